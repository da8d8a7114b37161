// The colours of classes and ratings. Both scales remain distinguishable under colour vision deficiency.

import { formatRating } from "./dom.js";

// The palette of Okabe and Ito, in the order of the ready model's classes, with grey for neutral.
const CLASS_COLORS = ["#d55e00", "#009e73", "#cc79a7", "#f0e442", "#b4bac2", "#0072b2", "#56b4e9", "#e69f00"];
const EMOTIONS = ["anger", "disgust", "fear", "happiness", "neutral", "sadness", "surprise"];
const DARK_CLASS_COLOR = "#0072b2";
// The OKLCH lightness of the lowest and the highest rating, and the lightness below which text is white.
const [LOW_LIGHTNESS, HIGH_LIGHTNESS, DARK_LIGHTNESS] = [0.9, 0.4, 0.58];

/** Return the CSS `background` and text `color` of the class `label`. */
export function getClassStyle(target, label) {
  const classes = target.classes.every((name) => EMOTIONS.includes(name)) ? EMOTIONS : target.classes;
  const background = CLASS_COLORS[classes.indexOf(label) % CLASS_COLORS.length];
  return { background, color: background === DARK_CLASS_COLOR ? "#fff" : "#000" };
}

/** Return the label and style of each value of `target`, and the values to list in the legend. */
export function createColorScale(target, rows) {
  if (target.classes.length) {
    return { formatValue: String, getStyle: (label) => getClassStyle(target, label), legendValues: target.classes };
  }
  // The range includes the prediction intervals, so that insignificant differences get similar colours.
  const values = rows
    .flatMap((row) => ["", "_low", "_high"].map((suffix) => row[target.name + suffix]))
    .filter((value) => value !== null)
    .sort((first, second) => first - second);
  const [minimum, maximum] = [values[0], values.at(-1)];
  const getStyle = (value) => {
    const fraction = (value - minimum) / (maximum - minimum) || 0;
    const lightness = LOW_LIGHTNESS + fraction * (HIGH_LIGHTNESS - LOW_LIGHTNESS);
    return { background: `oklch(${lightness} 0.1 245)`, color: lightness < DARK_LIGHTNESS ? "#fff" : "#000" };
  };
  const legendValues = [...new Set([minimum, (minimum + maximum) / 2, maximum])];
  return { formatValue: formatRating, getStyle, legendValues };
}
