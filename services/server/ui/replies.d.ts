// The parts of the API's replies that the dashboard reads. /openapi.json describes them in full.

export type Measure = "cpu_millis" | "memory_mib" | "slots";
export type Resources = Record<Measure, number>;
export type Labels = Record<string, string>;
export type Condition = "active" | "set_aside" | "cordoned" | "draining" | "not_ready" | "lost" | "retired";

export interface Page<Item> {
  items: Item[];
  next_page_token: string | null;
}

export interface Token {
  id: string;
  role: string;
  name: string | null;
  tenant: string | null;
}

export interface Totals {
  workers: number;
  capacity: Resources;
  allocated: Resources;
  demand: Resources;
  waiting: number;
  hibernated: number;
  checkpoint_bytes: number;
}

export interface Census {
  index: number;
  at: string;
  is_placement_paused: boolean;
  totals: Totals;
  shapes: Resources[];
  pools: ({ pool: string; ids: string[]; conditions: Condition[]; shapes: number[] } & Record<
    Measure,
    number[]
  >)[];
  waiting_reasons: { pool: string; message: string | null; count: number; since: string }[];
  waiting_claims: {
    id: string;
    tenant: string;
    pool: string;
    priority: number;
    size: Resources;
    since: string;
    message: string | null;
  }[];
}

export interface Series {
  begins_at: string;
  is_trimmed: boolean;
  to: string;
  step_seconds: number;
  points: (Totals & { at: string })[];
}

export interface Worker {
  id: string;
  uid: string;
  pool: string;
  group: string | null;
  epoch: number;
  labels: Labels;
  status: {
    state: string;
    cordoned_by: string | null;
    ready: boolean;
    lost: boolean;
    sandboxes: number;
    capacity: Resources;
    allocated: Resources;
    labels: Labels;
    drain_deadline: string | null;
    set_aside_until: string | null;
    message?: string;
  };
}

export interface WorkerReport {
  worker: Worker;
  sandboxes: { id: string; tenant: string; state: string; deadline: string }[];
}

export interface Spec {
  cpu_millis: number;
  memory_mib: number;
  priority: number;
  pool: string;
  labels?: Labels;
  selector?: Labels;
  command?: string[];
  cpu_max_millis?: number;
  ingress?: { public: boolean };
  idle_pause_seconds?: number;
  movable?: boolean;
}

export type Saved = "files" | "memory";

export interface Sandbox {
  id: string;
  tenant: string;
  created_at: string;
  spec: Spec;
  status: {
    state: string;
    worker: string | null;
    deadline: string | null;
    reason: string | null;
    message: string | null;
    saved: Saved | null;
    moves: number;
  };
}

export interface SandboxEvent {
  at: string;
  type: string;
  uid?: string;
  worker?: string;
  asked_by?: string;
  spec?: Spec;
  deadline?: string;
  reason?: string;
  message?: string;
  exit_code?: number;
  error?: { message: string };
  is_restore?: boolean;
  pause?: { cause: string; hibernates?: boolean };
  save?: { keeps: Saved; move?: { reason: string; to?: string } };
  checkpoint?: { id: string; parts: { id: string; bytes: number }[]; memory?: object };
  failure?: { cause: string; message: string };
  resumption?: { keeps: Saved };
}

export interface Timeline {
  events: SandboxEvent[];
  cut_at: string | null;
}

export interface Decision {
  at: string;
  kind: string;
  pool: string;
  group: string | null;
  machines: string[];
  machine_count: number;
  reason: string;
  asked_by: string | null;
}

export interface Pool {
  id: string;
  groups?: object;
}

export interface Plan {
  pool: string;
  desired: number;
  reason: string;
  warnings: string[];
  machines: { standing: string }[];
}

export interface Peer {
  kind: string;
  name: string;
  address: string | null;
  version: string | null;
  leader: boolean;
  voter: boolean;
  index: number | null;
  healthy: boolean;
  stable_since: string;
}

export interface Health {
  healthy: boolean;
  failure_tolerance: number;
  servers: Peer[];
  warnings: string[];
}

export interface Region {
  name: string;
  local: boolean;
  reachable: boolean;
  leader: string | null;
  last_heard_at: string | null;
  index: number | null;
  lag_events: number | null;
  lag_seconds: number | null;
  stale: boolean;
}
