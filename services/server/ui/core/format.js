// Numbers, sizes and times as people read them. Times are in the browser's zone.

/** @import { Measure } from "../replies.js" */

const whole = new Intl.NumberFormat("en");
const brief = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  roundingPriority: "morePrecision",
  maximumFractionDigits: 0,
});
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const day = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });

/** @type {[Measure, string][]} */
export const MEASURES = [
  ["cpu_millis", "CPU"],
  ["memory_mib", "Memory"],
  ["slots", "Slots"],
];

/** @param {number} number */
export const count = (number) => whole.format(number);

/**
 * @param {number} number
 * @param {string} one
 * @param {string} many
 */
export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

/** @param {number} share */
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

/** @param {string} word Such as `not_ready`. */
export const spaced = (word) => word.replaceAll("_", " ");

/**
 * @param {Measure} measure
 * @param {number} value
 */
export function amount(measure, value) {
  if (measure === "slots") return counted(value, "slot");
  if (measure === "cpu_millis") return `${brief.format(value / 1000)} CPU`;
  const power = value < 1024 ? 0 : value < 1024 ** 2 ? 1 : 2;
  return `${brief.format(value / 1024 ** power)} ${["MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} number */
export const bytes = (number) =>
  number < 1024 ** 2 ? `${Math.ceil(number / 1024)} KiB` : amount("memory_mib", number / 1024 ** 2);

/**
 * Such as "2 of 32 CPU", or "512 MiB of 64 GiB".
 * @param {Measure} measure
 * @param {number} part
 * @param {number} all
 */
export function outOf(measure, part, all) {
  return `${measure === "memory_mib" ? amount(measure, part) : amount(measure, part).split(" ")[0]} of ${amount(measure, all)}`;
}

/** @param {{cpu_millis: number, memory_mib: number}} resources */
export const size = ({ cpu_millis, memory_mib }) =>
  `${amount("cpu_millis", cpu_millis)}, ${amount("memory_mib", memory_mib)}`;

/** @param {number} millis */
export function duration(millis) {
  const seconds = Math.max(0, millis) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} days`;
}

/**
 * With the day, unless that is today.
 * @param {string | number} time
 */
export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? timeOfDay.format(date) : `${day.format(date)}, ${timeOfDay.format(date)}`;
}
