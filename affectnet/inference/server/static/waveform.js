// The 16-bit WAV file that /decode returns: its samples, its excerpts and its drawing.

import { formatTime } from "./dom.js";

const HEADER_BYTES = 44;
const PEAK_BLOCK_FRAMES = 64;
const AXIS_HEIGHT = 22;
const MIN_TICK_DISTANCE = 70;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200];

export class Waveform {
  constructor(buffer) {
    const header = new DataView(buffer);
    this.buffer = buffer;
    this.channelCount = header.getUint16(22, true);
    this.sampleRate = header.getUint32(24, true);
    this.samples = new Int16Array(buffer, HEADER_BYTES);
    this.duration = this.samples.length / this.channelCount / this.sampleRate;

    const blockSize = PEAK_BLOCK_FRAMES * this.channelCount;
    this.peaks = new Uint16Array(Math.ceil(this.samples.length / blockSize));
    for (let block = 0; block < this.peaks.length; block++) {
      this.peaks[block] = findPeak(this.samples, block * blockSize, (block + 1) * blockSize);
    }
    this.maxPeak = findPeak(this.peaks, 0, this.peaks.length) || 1;
  }

  /** Return a WAV file with all channels from `start` to `end` in seconds. */
  createExcerpt(start, end) {
    const [first, last] = [start, end].map((seconds) => Math.round(seconds * this.sampleRate) * this.channelCount);
    const samples = this.samples.subarray(first, last);
    const header = new DataView(this.buffer.slice(0, HEADER_BYTES));
    header.setUint32(4, HEADER_BYTES - 8 + samples.byteLength, true);
    header.setUint32(HEADER_BYTES - 4, samples.byteLength, true);
    return new File([header, samples], "utterance.wav");
  }

  /** Draw the time axis and the peaks from `start` to `end` in seconds. */
  drawRange(canvas, start, end) {
    const { clientWidth: width, clientHeight: height } = canvas;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.fillStyle = getComputedStyle(canvas).color;
    context.font = "11px system-ui, sans-serif";

    const secondsPerPixel = (end - start) / width;
    const tickSeconds = TICK_SECONDS.find((seconds) => seconds / secondsPerPixel >= MIN_TICK_DISTANCE) ?? end;
    for (let time = Math.floor(start / tickSeconds) * tickSeconds; time < end; time += tickSeconds) {
      const x = Math.round((time - start) / secondsPerPixel);
      context.fillRect(x, 0, 1, 8);
      const label = formatTime(time);
      if (x + 4 + context.measureText(label).width <= width) context.fillText(label, x + 4, 15);
    }

    const getBlockIndex = (x) => Math.floor(((start + x * secondsPerPixel) * this.sampleRate) / PEAK_BLOCK_FRAMES);
    const maxHeight = height - AXIS_HEIGHT - 6;
    for (let x = 0; x < width; x++) {
      const peak = findPeak(this.peaks, getBlockIndex(x), getBlockIndex(x + 1) + 1);
      const barHeight = Math.max((peak / this.maxPeak) * maxHeight, 1);
      context.fillRect(x, AXIS_HEIGHT + (maxHeight - barHeight) / 2, 1, barHeight);
    }
  }
}

function findPeak(values, start, stop) {
  let peak = 0;
  for (let index = start; index < Math.min(stop, values.length); index++) {
    peak = Math.max(peak, Math.abs(values[index]));
  }
  return peak;
}
