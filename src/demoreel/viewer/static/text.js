// Numbers and names as text.

export const whole = new Intl.NumberFormat("en").format;

export const collator = new Intl.Collator("en", { numeric: true });

export const episodeName = (id) => (/^\d+$/.test(id) ? `episode ${id}` : id);

export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Whole numbers in full, and others to four digits or more, as many as their whole part needs. */
export function numberText(value) {
  if (!Number.isFinite(value) || (Number.isInteger(value) && Math.abs(value) < 1e15)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e15) return value.toExponential(2);
  return size >= 1000 ? value.toFixed(1) : value.toPrecision(4);
}

export function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
