// The parts of the API's replies that the console reads.

type Row = Record<string, unknown>;
type Child = Node | string | null | undefined | false | Child[];
/** A page ends its polling when `signal` says that it has been left. */
type Page = (signal: AbortSignal, name: string) => Child;

/** A reply with its ETag. */
interface Tagged<T> {
  body: T;
  tag: string | null;
}

interface LoadProgress {
  step: string;
  tables_done: number;
  tables: number;
  rows: number;
  estimated_rows: number;
  rows_per_second: number;
  seconds_left: number | null;
}

interface Finding {
  code: string;
  severity: "note" | "warning" | "error";
  message: string;
}

interface Stream {
  subscription: string;
  destination: string;
  source: string;
  state: string;
  sequence: number;
  skipped: number;
  routed_sequence: number;
  can_force: boolean;
  complete: boolean;
  findings: Finding[];
  blocked_sequence: number | null;
  position: string;
  lag_seconds: number | null;
  backlog_bytes: number;
  error: string | null;
  waiting_for: string | null;
  load: LoadProgress | null;
  tables: { table: string; state: string }[];
  warnings: string[];
  mailbox?: { sent: number; confirmed: number; received: number; last_heard_at: string | null };
}

interface Status {
  streams: Stream[];
  removing: string[];
  sources: { source: string; held_log_bytes: number | null }[];
  alerts: { alert: string; subject: string; message: string }[];
}

interface Connection {
  url: string;
  topic?: string;
}

interface Definitions {
  sources?: Record<string, Connection>;
  destinations?: Record<string, Connection>;
  subscriptions?: Record<string, unknown>;
  peer_groups?: Record<string, { members: string[]; winner?: string }>;
}

interface Defined {
  changes: { action: string; kind: string; name: string }[];
  source_changes: string[];
  findings: string[];
  notes: string[];
}

interface Sample {
  at: string;
  seconds: number;
  transactions_per_second: number;
  changes_per_second: number;
  capture_seconds: number | null;
  queue_seconds: number | null;
  apply_seconds: number | null;
}

interface Job {
  id: string;
  state: string;
  detail: string | null;
  total?: number;
  schema?: { object: string; difference: string }[];
  mended?: unknown[];
  unmended?: { table: string }[];
  not_compared?: { table: string; reason: string }[];
  findings?: Finding[];
  differences?: { table: string; op: string; key: Row; source: Row | null; destination: Row | null }[];
}

interface Conflict {
  reason?: string;
  subscription: string;
  destination: string;
  recorded_at: string;
  sequence: number;
  resolution: string;
  table?: string;
  op?: string;
  kind?: string;
  key?: Row;
  incoming_wins?: boolean;
  incoming?: Row | null;
  local?: Row | null;
  other_rows?: Row[];
}

interface AuditEntry {
  id: number;
  at: string;
  kind: string;
  actor: string;
  action: string;
  subject: string;
  detail: string;
  position: string | null;
  sequence: number | null;
}

interface Transaction {
  position: string;
  sequence: number | null;
  committed_at: string | null;
  streams: { subscription: string; destination: string; sequence: number }[];
  changes: { sql: string }[];
  omitted: number;
}

interface LogPage {
  transactions: Transaction[];
  next: string | null;
}

interface ViewerCall {
  headers: Record<string, string>;
}

interface Window {
  SwaggerUIBundle(options: Row & { requestInterceptor(request: ViewerCall): ViewerCall }): void;
}
