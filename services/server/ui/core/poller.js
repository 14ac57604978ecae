// Loads something again and again: one request at a time, and none while the tab is hidden.

import { ApiError } from "./api.js";
import { showProblem } from "./notices.js";

/** A slow answer is followed by a pause this many times as long, up to the longest pause. */
const REST_FACTOR = 3;
const LONGEST_PAUSE_MS = 10_000;
const RETRY_MS = 1000;

/** @type {Set<Poller>} */
const pollers = new Set();

export class Poller {
  #load;
  #intervalMs;
  #timer = 0;
  #isLoading = false;
  #isWantedAgain = false;

  /**
   * @param {() => Promise<void>} load
   * @param {number} intervalMs
   */
  constructor(load, intervalMs) {
    this.#load = load;
    this.#intervalMs = intervalMs;
    pollers.add(this);
  }

  /** However often it is called during a load, one more follows. */
  async refresh() {
    clearTimeout(this.#timer);
    this.#isWantedAgain = this.#isLoading;
    if (this.#isLoading || document.hidden) return;
    this.#isLoading = true;
    const began = performance.now();
    let pause = RETRY_MS;
    try {
      await this.#load();
      showProblem(this, null);
      pause = Math.max(
        this.#intervalMs,
        Math.min(REST_FACTOR * (performance.now() - began), LONGEST_PAUSE_MS),
      );
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (!this.#isWantedAgain) showProblem(this, error);
    } finally {
      this.#isLoading = false;
      this.#timer = window.setTimeout(() => this.refresh(), this.#isWantedAgain ? 0 : pause);
    }
  }
}

export function refreshAll() {
  pollers.forEach((poller) => poller.refresh());
}

document.addEventListener("visibilitychange", refreshAll);
