// Playback of the whole recording or of one interval.

import { formatTime, getElement } from "./dom.js";

export class Player {
  #audio = getElement("player");
  #duration = 0;
  #stopTime = Infinity;
  #frameRequest = 0;

  /** `onTimeChange` receives the playback time in seconds, and whether playback is running. */
  constructor(onTimeChange) {
    this.onTimeChange = onTimeChange;
    getElement("play").onclick = () => (this.#audio.paused ? this.#resumePlayback() : this.pause());
    // Animation frames are precise, but a background tab gets only timeupdate events.
    for (const type of ["play", "pause", "timeupdate"]) this.#audio.addEventListener(type, () => this.#updateTime());
  }

  loadWaveform(waveform) {
    URL.revokeObjectURL(this.#audio.src);
    this.#audio.src = URL.createObjectURL(new Blob([waveform.buffer], { type: "audio/wav" }));
    this.#duration = waveform.duration;
    this.#updateTime();
  }

  playInterval(start, end = Infinity) {
    this.#audio.currentTime = start;
    this.#resumePlayback(end);
  }

  pause() {
    this.#audio.pause();
  }

  #resumePlayback(stopTime = Infinity) {
    this.#stopTime = stopTime;
    this.#audio.play().catch((error) => {
      if (error.name !== "AbortError") throw error; // A pause or a new source aborts a pending play request.
    });
  }

  #updateTime() {
    const audio = this.#audio;
    if (audio.currentTime >= this.#stopTime) this.pause();
    getElement("play").textContent = audio.paused ? "Play" : "Pause";
    getElement("clock").textContent = `${formatTime(audio.currentTime)} / ${formatTime(this.#duration)}`;
    this.onTimeChange(audio.currentTime, !audio.paused);
    cancelAnimationFrame(this.#frameRequest);
    if (!audio.paused) this.#frameRequest = requestAnimationFrame(() => this.#updateTime());
  }
}
