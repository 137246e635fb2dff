// Arithmetic on arrays that can be too long to spread into arguments.

export const computeSum = (values) => values.reduce((total, value) => total + value, 0);

export const findMax = (values) => values.reduce((max, value) => Math.max(max, value), -Infinity);

export const findMin = (values) => values.reduce((min, value) => Math.min(min, value), Infinity);

/** Interpolates linearly between the ascending [x, y] `points`, and is constant beyond them. */
export function interpolatePoints(points, x) {
  const upperIndex = points.findIndex(([pointX]) => pointX >= x);
  if (upperIndex === -1) return points.at(-1)[1];
  if (upperIndex === 0) return points[0][1];
  const [x0, y0] = points[upperIndex - 1];
  const [x1, y1] = points[upperIndex];
  return y0 + (y1 - y0) * ((x - x0) / (x1 - x0));
}
