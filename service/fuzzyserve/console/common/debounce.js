// Delays a call until the user pauses.

const DEFAULT_DELAY_MILLISECONDS = 250;

/** Returns a function that schedules `callback`. Its `cancel` drops a scheduled call. */
export function createDebouncedCall(callback, delayMilliseconds = DEFAULT_DELAY_MILLISECONDS) {
  let timer;
  function scheduleCall() {
    clearTimeout(timer);
    timer = setTimeout(callback, delayMilliseconds);
  }
  scheduleCall.cancel = () => clearTimeout(timer);
  return scheduleCall;
}
