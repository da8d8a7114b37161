// Recording from the microphone.

import { formatTime, getElement } from "./dom.js";

// The browser's voice processing would alter the cues that the model relies on.
const AUDIO_CONSTRAINTS = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
const TIMER_INTERVAL_MILLISECONDS = 250;
// Recording stops this long before the server's duration limit.
const LIMIT_MARGIN_SECONDS = 2;
const SUFFIXES = ["webm", "mp4", "ogg"];

/** Record until the record button is pressed again or `maxSeconds` have passed, and return the File. */
export async function recordAudio(maxSeconds) {
  const stream = await openMicrophone();
  const button = getElement("record");
  const recorder = new MediaRecorder(stream);
  const stopRecorder = () => recorder.stop();
  const startTime = performance.now();
  const updateTimer = () => {
    const seconds = (performance.now() - startTime) / 1000;
    button.textContent = `Stop (${formatTime(seconds)})`;
    if (seconds >= maxSeconds - LIMIT_MARGIN_SECONDS) stopRecorder();
  };
  const timer = setInterval(updateTimer, TIMER_INTERVAL_MILLISECONDS);
  button.classList.add("recording");
  button.addEventListener("click", stopRecorder);
  try {
    const { data } = await new Promise((resolve) => {
      recorder.ondataavailable = resolve;
      recorder.start();
      updateTimer();
    });
    return new File([data], `recording.${SUFFIXES.find((suffix) => data.type.includes(suffix)) ?? "webm"}`);
  } finally {
    clearInterval(timer);
    button.removeEventListener("click", stopRecorder);
    button.classList.remove("recording");
    button.textContent = "Record";
    for (const track of stream.getTracks()) track.stop();
  }
}

async function openMicrophone() {
  if (!navigator.mediaDevices) {
    throw new Error("The browser allows recording only on localhost or over HTTPS. Choose a file instead.");
  }
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: AUDIO_CONSTRAINTS });
  } catch {
    throw new Error("The microphone cannot be used. Check that one is connected, and allow this page to use it.");
  }
}
