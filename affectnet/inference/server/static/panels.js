// The panels around the timeline: progress, the chosen utterance, the summary and the downloads.

import { getClassStyle } from "./colors.js";
import { createElement, formatPercentage, formatRating, formatSpeaker, formatTime, getElement } from "./dom.js";

// The displayed name of a step, by the first word of its progress bar's description.
const STEP_NAMES = {
  Checking: "Reading the recording",
  Segmenting: "Finding the utterances",
  Finding: "Finding the speakers",
  Diarising: "Finding the speakers",
  Detecting: "Finding the speech",
  Deriving: "Processing the utterances",
  Extracting: "Analysing the utterances",
  Predicting: "Overall",
};

/** Show a bar for each step, which has a `name` and, unless it is indeterminate, a completed `fraction`. */
export function showSteps(steps) {
  const container = getElement("steps");
  // Existing bars are reused, because a new indeterminate bar would restart its animation.
  while (container.children.length > steps.length) container.lastChild.remove();
  for (const [index, { name, fraction }] of steps.entries()) {
    if (!container.children[index]) container.append(createElement("label", {}, "", createElement("progress")));
    const [text, bar] = container.children[index].childNodes;
    text.data = fraction === undefined ? `${name}…` : `${name}: ${formatPercentage(fraction)}`;
    if (fraction === undefined) bar.removeAttribute("value");
    else bar.value = fraction;
  }
  getElement("status").hidden = !steps.length;
}

/** Show a progress event of /analyze. A step with a single unit of work is shown only if it is the innermost. */
export function showProgress({ is_queued: isQueued, steps }) {
  const visibleSteps = steps
    .filter((step, index) => step.total > 1 || index === steps.length - 1)
    .map(({ description, completed, total }) => ({
      name: STEP_NAMES[description.split(" ")[0]] ?? description,
      fraction: total > 1 ? completed / total : undefined,
    }));
  showSteps(visibleSteps.length ? visibleSteps : [{ name: isQueued ? "Waiting for other recordings" : "Analysing" }]);
}

export function showUtterance(rows, index, targets) {
  const row = rows[index];
  const times = `${formatTime(row.start, 1)} to ${formatTime(row.end, 1)}`;
  const notes = [row.speaker && formatSpeaker(row.speaker), times, row.overlap && "someone else speaks too"];
  getElement("utterance-title").textContent = `Utterance ${index + 1} of ${rows.length}`;
  getElement("utterance-time").textContent = notes.filter(Boolean).join(" · ");
  const createSection = (target) => {
    const heading = createElement("h3", { hidden: targets.length === 1 && target.classes.length > 0 }, target.name);
    return createElement("div", {}, heading, (target.classes.length ? createProbabilities : createRating)(row, target));
  };
  getElement("scores").replaceChildren(...(row.error ? [`No prediction: ${row.error}.`] : targets.map(createSection)));
}

/** Show a transcript, or a note in its position if `isPlaceholder`. */
export function showTranscript(text, isPlaceholder = false) {
  Object.assign(getElement("transcript"), { textContent: text, className: isPlaceholder ? "placeholder" : "" });
}

export function showSummary(summaryRows, target, hasSpeakers) {
  const elements = summaryRows.map((row) => {
    const name = hasSpeakers ? formatSpeaker(row.speaker) : "Whole recording";
    const heading = createElement(
      "div",
      { className: "toolbar" },
      createElement("h3", {}, name),
      createElement("span", { className: "hint" }, `${formatTime(row.speaking_seconds)} of speech`),
    );
    return createElement("div", { className: "summary-row" }, heading, ...createSpeakerScores(row, target));
  });
  getElement("summary-rows").replaceChildren(...elements);
  getElement("summary").hidden = !elements.length;
}

/** Link the downloads to `files`, which maps each suffix to the text of its file. */
export function showDownloads(files, recordingName) {
  for (const link of getElement("downloads").children) {
    const { suffix } = link.dataset;
    URL.revokeObjectURL(link.href);
    link.href = URL.createObjectURL(new Blob([files[suffix]], { type: "application/octet-stream" }));
    link.download = recordingName.replace(/\.\w+$/, "") + suffix;
  }
}

function createProbabilities(row, target) {
  const cells = target.classes.flatMap((label) => {
    const probability = row[`${target.name}_prob_${label}`];
    const className = label === row[target.name] ? "predicted" : "";
    return [
      createElement("span", { className }, label),
      createElement("div", { className: "bar" }, createBarSegment(target, label, probability)),
      createElement("span", { className: `percentage ${className}` }, formatPercentage(probability)),
    ];
  });
  return createElement("div", { className: "score-table" }, ...cells);
}

function createRating(row, target) {
  const [value, low, high] = ["", "_low", "_high"].map((suffix) => row[target.name + suffix]);
  const interval = low === null ? "" : ` 90% interval: ${formatRating(low)} to ${formatRating(high)}`;
  return createElement(
    "p",
    {},
    createElement("span", { className: "rating" }, value === null ? "" : formatRating(value)),
    createElement("span", { className: "hint" }, interval),
  );
}

function createSpeakerScores(row, target) {
  const createNote = (text) => createElement("p", { className: "hint" }, text);
  if (!row.scored_seconds) return [createNote("Too little speech for a prediction")];
  if (!target.classes.length) return [createNote(`Mean ${target.name}: ${formatRating(row[`${target.name}_mean`])}`)];
  const shares = target.classes
    .map((label) => ({ label, share: row[`${target.name}_share_${label}`] }))
    .filter(({ share }) => share > 0)
    .sort((first, second) => second.share - first.share);
  const segments = shares.map(({ label, share }) => createBarSegment(target, label, share));
  const text = shares.map(({ label, share }) => `${label} ${formatPercentage(share)}`).join(" · ");
  return [createElement("div", { className: "bar" }, ...segments), createNote(text)];
}

function createBarSegment(target, label, fraction) {
  return createElement("span", { style: { ...getClassStyle(target, label), width: `${100 * fraction}%` } });
}
