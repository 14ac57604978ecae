// Where each machine's cell lies. Each pool is a block of rows under its name.

/**
 * @import { Machine } from "./machines.js"
 * @typedef {{pool: string, first: number, count: number, top: number}} Block `top` is that of its first row.
 */

const TITLE_HEIGHT = 26;
const LARGEST_PITCH = 72;
const SMALLEST_PITCH = 5;
/** Cells shrink until the rows fit this. Past the smallest pitch, the map grows instead. */
const WANTED_HEIGHT = 340;

export class Layout {
  /** @type {Block[]} */
  blocks = [];
  /** From one cell to the next. */
  pitch = LARGEST_PITCH;
  height = 0;

  /**
   * @param {Machine[]} machines Pool by pool.
   * @param {number} width
   */
  constructor(machines, width) {
    this.width = width;
    this.count = machines.length;
    machines.forEach(({ pool }, first) => {
      const block = this.blocks.at(-1);
      if (block?.pool === pool) block.count += 1;
      else this.blocks.push({ pool, first, count: 1, top: 0 });
    });
    const rows = () => this.blocks.reduce((sum, block) => sum + this.#rowsOf(block), 0);
    while (
      this.pitch > SMALLEST_PITCH &&
      rows() * this.pitch > Math.max(WANTED_HEIGHT, this.blocks.length * TITLE_HEIGHT)
    )
      this.pitch -= 1;
    for (const block of this.blocks) {
      block.top = this.height + TITLE_HEIGHT;
      this.height = block.top + this.#rowsOf(block) * this.pitch;
    }
  }

  get columns() {
    return Math.max(1, Math.floor(this.width / this.pitch));
  }

  /** A cell's side, which leaves a gap to the next. */
  get side() {
    return this.pitch - Math.max(1, Math.round(this.pitch / 10));
  }

  /** @param {Block} block */
  #rowsOf(block) {
    return Math.ceil(block.count / this.columns);
  }

  /** @param {number} index */
  #blockOf(index) {
    return this.blocks.findLast((block) => block.first <= index) ?? this.blocks[0];
  }

  /**
   * @param {number} index
   * @param {Block} block
   */
  corner(index, block = this.#blockOf(index)) {
    const offset = index - block.first;
    return {
      x: (offset % this.columns) * this.pitch,
      y: block.top + Math.floor(offset / this.columns) * this.pitch,
    };
  }

  /**
   * The machine at a point, or -1.
   * @param {number} x
   * @param {number} y
   */
  indexAt(x, y) {
    const [block, column] = [this.blocks.findLast(({ top }) => top <= y), Math.floor(x / this.pitch)];
    if (!block || column < 0 || column >= this.columns) return -1;
    const offset = Math.floor((y - block.top) / this.pitch) * this.columns + column;
    return offset < block.count ? block.first + offset : -1;
  }

  /**
   * The machine in the row below or above, which may be in the next pool.
   * @param {number} index
   * @param {1 | -1} direction
   */
  vertical(index, direction) {
    const block = this.#blockOf(index);
    const column = (index - block.first) % this.columns;
    const rowStart = index - column;
    const inNextRow =
      direction > 0 ? Math.min(rowStart + this.columns, block.first + block.count) : rowStart - 1;
    if (inNextRow < 0 || inNextRow >= this.count) return index;
    const { first, count } = this.#blockOf(inNextRow);
    return Math.min(inNextRow - ((inNextRow - first) % this.columns) + column, first + count - 1);
  }
}
