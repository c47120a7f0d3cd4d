// Formats numbers and times for display. Times use the browser's time zone.

export const NO_VALUE = "–";
const INTEGER_FORMAT = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const THREE_DIGIT_FORMAT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const TWO_DIGIT_FORMAT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 2 });
const COMPACT_FORMAT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3, notation: "compact" });
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DATE_FORMAT = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });

export const formatCount = (value) => (value == null ? NO_VALUE : INTEGER_FORMAT.format(value));
export const pluralize = (value, noun) => `${formatCount(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const formatTime = (time) => TIME_FORMAT.format(new Date(time));

export function formatNumber(value) {
  if (value == null) return NO_VALUE;
  const magnitude = Math.abs(value);
  return (magnitude >= 100_000 ? COMPACT_FORMAT : magnitude >= 100 ? INTEGER_FORMAT : THREE_DIGIT_FORMAT).format(value);
}

/** A `ratio` below 1 is never rounded up to 100%. */
export function formatPercent(ratio) {
  if (ratio == null) return NO_VALUE;
  const percentage = ratio < 1 ? Math.min(100 * ratio, 99.9) : 100 * ratio;
  return `${(Math.abs(percentage) < 1 ? TWO_DIGIT_FORMAT : THREE_DIGIT_FORMAT).format(percentage)}%`;
}

export const getTimeUnit = (durationSeconds) =>
  Object.entries({ d: 86400, h: 3600, min: 60 }).find(([, unitSeconds]) => durationSeconds >= unitSeconds) ?? ["s", 1];

export function formatSeconds(value) {
  if (value == null) return NO_VALUE;
  const magnitude = Math.abs(value);
  if (magnitude && magnitude < 1) return `${THREE_DIGIT_FORMAT.format(value * 1000)} ms`;
  const [unit, unitSeconds] = getTimeUnit(magnitude);
  const scaled = value / unitSeconds;
  return `${magnitude >= 10 * unitSeconds ? INTEGER_FORMAT.format(scaled) : Number(scaled.toFixed(1))} ${unit}`;
}

export const getFormatter = (unit) => ({ share: formatPercent, seconds: formatSeconds })[unit] ?? formatNumber;
export const formatElapsed = (start, end) =>
  formatSeconds(Math.max(Math.round((new Date(end) - new Date(start)) / 1000), 0));

export function formatDateTime(time) {
  const date = new Date(time);
  return date.toDateString() === new Date().toDateString()
    ? formatTime(date)
    : `${DATE_FORMAT.format(date)} ${formatTime(date)}`;
}
