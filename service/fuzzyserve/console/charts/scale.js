// Linear scales and their tick values.

const TICK_STEPS = [1, 2, 5, 10];

/** Returns a function that maps [low, high] to percentages from 0 to 100. */
export function createScale(low, high) {
  return (value) => (high > low ? (100 * (value - low)) / (high - low) : 50);
}

/** Returns about `count` round values within [low, high]. */
export function computeTicks(low, high, count) {
  const minStep = (high - low) / count;
  if (!(minStep > 0 && Number.isFinite(minStep))) return [low];
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * TICK_STEPS.find((factor) => factor * magnitude >= minStep);
  const firstIndex = Math.ceil(low / step);
  const tickCount = Math.floor(high / step) - firstIndex + 1;
  return Array.from({ length: Math.min(tickCount, count + 1) }, (_, offset) =>
    Number(((firstIndex + offset) * step).toPrecision(15)),
  );
}
