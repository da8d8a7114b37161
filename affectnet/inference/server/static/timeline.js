// The zoomable timeline: the waveform, the playhead, and a lane of utterances for each speaker.

import { createColorScale } from "./colors.js";
import { createElement, formatSpeaker, formatTime, getElement } from "./dom.js";

const MAX_PIXELS_PER_SECOND = 200;
// At the initial zoom, a typical utterance is at least this wide, so that its label fits and a finger can hit it.
const MIN_UTTERANCE_PIXELS = 72;

export class Timeline {
  #viewport = getElement("viewport");
  #track = getElement("track");
  #canvas = getElement("waveform");
  #waveform = null;
  #playheadTime = 0;
  #buttons = [];
  #selectedIndex = 0;

  /** `onSelect` receives the index of the chosen row, and `onSeek` a time in seconds. */
  constructor(onSelect, onSeek) {
    this.onSelect = onSelect;
    this.#canvas.onclick = ({ offsetX }) => onSeek(this.#getTime(this.#viewport.scrollLeft + offsetX));
    this.#viewport.onscroll = () => this.#drawWaveform();
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#drawWaveform());
    new ResizeObserver(() => this.#drawWaveform()).observe(this.#viewport);
    getElement("zoom-in").onclick = () => this.#setScale(this.#getScale() * 2);
    getElement("zoom-out").onclick = () => this.#setScale(this.#getScale() / 2);
    getElement("lanes").onkeydown = (event) => this.#handleKey(event);
  }

  showWaveform(waveform) {
    this.#waveform = waveform;
    this.#setScale(0);
  }

  clearRows() {
    getElement("lanes").replaceChildren();
    getElement("timeline-footer").hidden = true;
  }

  /** Show `rows` in the colours of `target`. Each row has `start` and `end`. */
  showRows(rows, target) {
    const scale = createColorScale(target, rows);
    this.#buttons = rows.map((row, index) => this.#createButton(row, index, row[target.name], scale));
    const buttonsBySpeaker = Map.groupBy(this.#buttons, (_, index) => rows[index].speaker ?? "");
    const lanes = [...buttonsBySpeaker].flatMap(([speaker, buttons]) => {
      const name = formatSpeaker(speaker);
      const lane = createElement("div", { className: "lane", role: "group", ariaLabel: name || "Utterances" });
      for (const button of buttons) lane.append(button);
      return name ? [createElement("h3", { className: "lane-name" }, name), lane] : [lane];
    });
    getElement("lanes").replaceChildren(...lanes);

    const legendItems = scale.legendValues.map((value) => {
      const swatch = createElement("span", { className: "swatch", style: scale.getStyle(value) });
      return createElement("li", {}, swatch, scale.formatValue(value));
    });
    getElement("legend").replaceChildren(...legendItems);
    getElement("timeline-footer").hidden = false;
  }

  zoomToUtterances(rows) {
    const durations = rows.map((row) => row.end - row.start).sort((first, second) => first - second);
    this.#setScale(MIN_UTTERANCE_PIXELS / durations[Math.floor(durations.length / 2)]);
    this.#viewport.scrollLeft = 0;
  }

  /** Mark the row at `index`. Only its button is a tab stop. */
  markSelected(index) {
    Object.assign(this.#buttons[this.#selectedIndex] ?? {}, { ariaCurrent: null, tabIndex: -1 });
    Object.assign(this.#buttons[index], { ariaCurrent: "true", tabIndex: 0 });
    this.#selectedIndex = index;
  }

  /** Move the playhead to `time`. If playback takes it past the right edge, scroll to keep it visible. */
  movePlayhead(time, isPlaying) {
    getElement("playhead").style.left = this.#formatWidth(time);
    const { scrollLeft, clientWidth } = this.#viewport;
    const [start, end] = [this.#getTime(scrollLeft), this.#getTime(scrollLeft + clientWidth)];
    if (isPlaying && start <= this.#playheadTime && this.#playheadTime <= end && end < time) {
      this.#viewport.scrollLeft = time * this.#getScale() - clientWidth / 10;
    }
    this.#playheadTime = time;
  }

  #createButton(row, index, value, scale) {
    const label = value === null ? "" : scale.formatValue(value);
    const description = `${label || "No prediction"}, ${formatTime(row.start, 1)} to ${formatTime(row.end, 1)}`;
    const position = { left: this.#formatWidth(row.start), width: this.#formatWidth(row.end - row.start) };
    const properties = {
      type: "button",
      className: value === null ? "segment unscored" : "segment",
      style: { ...position, ...(value === null ? {} : scale.getStyle(value)) },
      title: description,
      ariaLabel: description,
      tabIndex: -1,
      onclick: () => this.onSelect(index),
    };
    return createElement("button", properties, label);
  }

  #handleKey(event) {
    const [previous, next] = [this.#selectedIndex - 1, this.#selectedIndex + 1];
    const indicesByKey = { ArrowLeft: previous, ArrowRight: next, Home: 0, End: this.#buttons.length - 1 };
    const button = this.#buttons[indicesByKey[event.key]];
    if (!button || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    button.focus();
    button.scrollIntoView({ block: "nearest", inline: "nearest" });
    button.click();
  }

  /** Set the scale, and keep the time at the centre of the viewport. At 0, the whole recording fits the viewport. */
  #setScale(pixelsPerSecond) {
    const halfWidth = this.#viewport.clientWidth / 2;
    const centerFraction = (this.#viewport.scrollLeft + halfWidth) / this.#track.clientWidth;
    this.#track.style.width = `${Math.min(pixelsPerSecond, MAX_PIXELS_PER_SECOND) * this.#waveform.duration}px`;
    this.#viewport.scrollLeft = centerFraction * this.#track.clientWidth - halfWidth;
    this.#drawWaveform();
  }

  #getScale() {
    return this.#track.clientWidth / this.#waveform.duration;
  }

  #drawWaveform() {
    const { scrollLeft, clientWidth } = this.#viewport;
    if (!this.#waveform || !clientWidth) return;
    getElement("zoom-out").disabled = this.#track.clientWidth <= clientWidth;
    getElement("zoom-in").disabled = this.#track.clientWidth + 1 >= MAX_PIXELS_PER_SECOND * this.#waveform.duration;
    this.#canvas.style.width = `${clientWidth}px`;
    this.#waveform.drawRange(this.#canvas, this.#getTime(scrollLeft), this.#getTime(scrollLeft + clientWidth));
  }

  #getTime(x) {
    return x / this.#getScale();
  }

  #formatWidth(seconds) {
    return `${(100 * seconds) / this.#waveform.duration}%`;
  }
}
