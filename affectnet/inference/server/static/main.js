// The state of the page, and the handlers that connect its controls to the server.

import * as api from "./api.js";
import { createElement, getElement } from "./dom.js";
import * as panels from "./panels.js";
import { Player } from "./player.js";
import { recordAudio } from "./recorder.js";
import { Timeline } from "./timeline.js";
import { Waveform } from "./waveform.js";

// Utterances that the user skips within this time are not transcribed.
const TRANSCRIPTION_DELAY_MILLISECONDS = 200;

const timeline = new Timeline(selectUtterance, (time) => player.playInterval(time));
const player = new Player((time, isPlaying) => timeline.movePlayhead(time, isPlaying));
const state = {
  file: null,
  waveform: null,
  rows: [],
  summary: [],
  selectedIndex: 0,
  // The promise of each requested transcript, by row index.
  transcripts: new Map(),
  // Aborts the requests for the current file and options.
  controller: new AbortController(),
  isRecording: false,
};

const info = await api.fetchInfo().catch((error) => {
  showError(error.message);
  throw error;
});
showModelInfo();
addEventListeners();

function showModelInfo() {
  getElement("limits").textContent = `Audio or video, up to ${info.max_minutes} minutes and ${info.max_megabytes} MB`;
  getElement("ready-model-note").hidden = !info.is_ready_model;
  getElement("transcribe-option").hidden = info.always_transcribes || !info.can_transcribe;
  if (!info.can_diarize) getElement("auto-speakers").remove();
  getElement("target").append(...info.targets.map(({ name }) => createElement("option", {}, name)));
  getElement("target").hidden = info.targets.length === 1;
  showOptionControls();
}

function addEventListeners() {
  const fileInput = getElement("audio-file");
  getElement("choose-file").onclick = () => fileInput.click();
  fileInput.onchange = () => {
    analyzeFile(fileInput.files[0]);
    fileInput.value = ""; // The same file can then be chosen again.
  };
  getElement("record").onclick = recordAndAnalyze;
  getElement("cancel").onclick = clearResult;
  getElement("target").onchange = showTarget;
  getElement("options").onchange = () => {
    showOptionControls();
    analyzeFile(state.file);
  };
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    const { files } = event.dataTransfer;
    if (files.length > 1) showError(`Drop one recording at a time. These were ${files.length} files.`);
    else analyzeFile(files[0]);
  };
}

function showOptionControls() {
  getElement("rttm-file").hidden = getElement("speakers").value !== "rttm";
  getElement("center-hint").hidden = !getElement("center").checked;
}

function showError(message) {
  Object.assign(getElement("error"), { textContent: message, hidden: !message });
}

function clearResult() {
  state.controller.abort();
  state.controller = new AbortController();
  state.transcripts = new Map();
  state.rows = [];
  player.pause();
  timeline.clearRows();
  panels.showSteps([]);
  showError("");
  getElement("result").hidden = getElement("panels").hidden = true;
}

async function recordAndAnalyze() {
  if (state.isRecording) return;
  state.isRecording = true;
  player.pause();
  showError("");
  try {
    analyzeFile(await recordAudio(60 * info.max_minutes));
  } catch (error) {
    showError(error.message);
  } finally {
    state.isRecording = false;
  }
}

async function analyzeFile(file) {
  if (!file) return;
  clearResult();
  state.file = file;
  const { signal } = state.controller;
  try {
    await validateFile(file);
    const fields = { audio: file, ...readOptions() };
    panels.showSteps([{ name: "Reading the recording" }]);
    showRecording(new Waveform(await api.decodeRecording(fields, signal)));
    if (fields.speakers === "channels" && state.waveform.channelCount === 1) {
      throw new Error("This recording has only one channel. Choose another setting under “Speakers”.");
    }
    showResult(await api.analyzeRecording(fields, signal, panels.showProgress));
  } catch (error) {
    if (!signal.aborted) showError(error.message);
  } finally {
    if (!signal.aborted) panels.showSteps([]);
  }
}

async function validateFile(file) {
  if (file.size > info.max_megabytes * 1e6) {
    throw new Error(`“${file.name}” exceeds the limit of ${info.max_megabytes} MB. Choose a smaller file.`);
  }
  // Uploading a directory or a deleted file would fail like a lost connection.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error(`“${file.name}” cannot be opened. Choose a single audio or video file.`);
  });
}

function readOptions() {
  const speakers = getElement("speakers").value;
  const [rttmFile] = getElement("rttm-file").files;
  if (speakers === "rttm" && !rttmFile) throw new Error("Choose the RTTM file that says who speaks when.");
  return {
    speakers: speakers === "rttm" ? rttmFile : speakers,
    transcribe: getElement("transcribe").checked,
    center: getElement("center").checked ? "speaker" : "",
  };
}

function showRecording(waveform) {
  state.waveform = waveform;
  getElement("file-name").textContent = state.file.name;
  getElement("result").hidden = false;
  timeline.showWaveform(waveform);
  player.loadWaveform(waveform);
}

function showResult({ rows, summary, files }) {
  const firstScoredIndex = rows.findIndex((row) => !row.error);
  if (firstScoredIndex < 0) {
    // The server prefixes the row's id, which is the file name.
    const reason = rows[0].error.replace(/^id (['"]).*?\1: /, "");
    throw new Error(`There is no prediction for “${state.file.name}”: ${reason}.`);
  }
  // A short recording is not segmented, and has no times.
  state.rows = rows.map((row) => ({ ...row, start: row.start ?? 0, end: row.end ?? state.waveform.duration }));
  state.summary = summary;
  state.selectedIndex = firstScoredIndex;
  showTarget();
  timeline.zoomToUtterances(state.rows);
  showUtterance(firstScoredIndex);
  panels.showDownloads(files, state.file.name);
  getElement("download-hint").hidden = !info.can_transcribe || readTranscript(rows[0]) !== null;
  getElement("panels").hidden = false;
  getElement("result").scrollIntoView({ block: "nearest" });
}

function showTarget() {
  if (!state.rows.length) return;
  const target = info.targets[getElement("target").selectedIndex];
  timeline.showRows(state.rows, target);
  timeline.markSelected(state.selectedIndex);
  panels.showSummary(state.summary, target, "overlap" in state.rows[0]);
}

function selectUtterance(index) {
  player.playInterval(state.rows[index].start, state.rows[index].end);
  showUtterance(index);
}

async function showUtterance(index) {
  const { signal } = state.controller;
  const isCurrent = () => !signal.aborted && state.selectedIndex === index;
  state.selectedIndex = index;
  timeline.markSelected(index);
  panels.showUtterance(state.rows, index, info.targets);
  if (!info.can_transcribe) {
    panels.showTranscript("Transcripts are off. They need the server option --transcribe.", true);
    return;
  }
  try {
    let text = readTranscript(state.rows[index]);
    if (text === null) {
      panels.showTranscript("Transcribing…", true);
      if (!state.transcripts.has(index)) {
        await new Promise((resolve) => setTimeout(resolve, TRANSCRIPTION_DELAY_MILLISECONDS));
        if (!isCurrent()) return;
        state.transcripts.set(index, state.transcripts.get(index) ?? fetchTranscript(state.rows[index], signal));
      }
      text = await state.transcripts.get(index);
    }
    if (isCurrent()) panels.showTranscript(text || "No words were recognised.", !text);
  } catch (error) {
    if (!signal.aborted) state.transcripts.delete(index);
    if (isCurrent()) panels.showTranscript(error.message, true);
  }
}

/** Return the transcript in `row`, or null if it was not transcribed. */
function readTranscript(row) {
  const column = info.transcript_columns.find((name) => name in row);
  return column === undefined ? null : (row[column] ?? "");
}

/** Transcribe one utterance. The server keeps no recording, so its samples are uploaded again. */
async function fetchTranscript(row, signal) {
  const audio = state.waveform.createExcerpt(row.start, row.end);
  const channel = state.waveform.channelCount > 1 ? row.speaker.replace("channel_", "") : "";
  const [transcribedRow] = await api.predictRows({ audio, channel, transcribe: true, whole: true }, signal);
  return readTranscript(transcribedRow);
}
