// Element creation and formatting. Strings become text nodes, so names and transcripts are never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

/** Create an element. `properties.style` is an object of CSS properties. */
export function createElement(tagName, { style = {}, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

/** Format `seconds` as m:ss or h:mm:ss, with `decimals` fractional digits. */
export function formatTime(seconds, decimals = 0) {
  const rounded = Number(seconds.toFixed(decimals));
  const [hours, minutes] = [Math.floor(rounded / 3600), Math.floor(rounded / 60) % 60];
  const secondsText = (rounded % 60).toFixed(decimals).padStart(decimals ? 3 + decimals : 2, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${secondsText}` : `${minutes}:${secondsText}`;
}

export const formatPercentage = (fraction) => `${Math.round(100 * fraction)}%`;

export const formatRating = (value) => String(Number(value.toPrecision(3)));

export const formatSpeaker = (name) => name.replace(/^channel_(\d+)$/, "Channel $1");
