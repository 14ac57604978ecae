// Turns a census's columns into one object for each worker.

import { counted, percent, spaced } from "../core/format.js";

/**
 * @import { Census, Condition, Measure, Resources } from "../replies.js"
 *
 * @typedef {object} Machine
 * @property {string} id
 * @property {string} pool
 * @property {Condition} condition
 * @property {Resources} capacity
 * @property {Resources} allocated
 */

/**
 * Pool by pool.
 * @param {Census} census
 * @returns {Machine[]}
 */
export function machinesOf({ pools, shapes }) {
  return pools.flatMap((columns) =>
    columns.ids.map((id, row) => ({
      id,
      pool: columns.pool,
      condition: columns.conditions[row],
      capacity: shapes[columns.shapes[row]],
      allocated: {
        cpu_millis: columns.cpu_millis[row],
        memory_mib: columns.memory_mib[row],
        slots: columns.slots[row],
      },
    })),
  );
}

/**
 * From 0 to 1.
 * @param {{capacity: Resources, allocated: Resources}} machine
 * @param {Measure | ""} measure With none, that which is nearest to running out.
 * @returns {number}
 */
export function fill(machine, measure) {
  if (!measure)
    return Math.max(fill(machine, "cpu_millis"), fill(machine, "memory_mib"), fill(machine, "slots"));
  return machine.allocated[measure] / (machine.capacity[measure] || 1);
}

/** @param {Machine} machine */
export function describe(machine) {
  const use = `CPU ${percent(fill(machine, "cpu_millis"))}, memory ${percent(fill(machine, "memory_mib"))}`;
  return `${spaced(machine.condition)}, ${counted(machine.allocated.slots, "sandbox", "sandboxes")}, ${use}`;
}
