// The admin API's replies, as far as the page uses them. /openapi.json describes each field.

type Counts = Record<string, number>;
/** Whatever a template can show. */
type Content = unknown;
type Tone = "good" | "warn" | "bad" | "muted" | "";

interface Blocker {
  subject: string;
  cause: string;
  for_seconds: number;
  instances?: string[];
}
interface Partition {
  partition: number;
  offset: number;
  lag: number | null;
  skipped: [number, number][];
}
interface Rates {
  records: number;
  requests: number;
  avoided: number;
}

interface CallCounts {
  endpoint: string;
  health: string;
  made: number;
  failed: number;
  avoided: number;
  in_flight: number;
  error: string | null;
}

interface Figures {
  records: Counts;
  in_flight: number;
  rates: Rates | null;
  freshness_seconds: number | null;
  staleness_seconds: number;
  calls: Record<string, CallCounts>;
  blocked: Blocker[];
  needs_replay: boolean;
}

interface Totals extends Figures {
  lag: number | null;
  skipped: number;
}

interface Instance extends Figures {
  id: string;
  name: string;
  version: string;
  role: string;
  started_at: string;
  silent_seconds: number;
  rules_version: number;
  partitions: Partition[];
}

interface Status {
  name: string;
  gate: string;
  gate_reason: string;
  role: string;
  rules_version: number;
  dead_letters: number;
  pending: { keys: number; bytes: number; groups: { call: string; cause: string; keys: number }[] };
  coalescing: { is_on: boolean; reason: string } | null;
  blocked: Blocker[];
  instance: string;
  now: string;
  instances: Instance[];
  totals: Totals | null;
  can_write: boolean;
  can_replay: boolean;
}

/** What every view is given. */
interface ViewProps {
  status: Status;
  query: URLSearchParams;
  samples: Sample[];
}
/** The totals at one moment, in Unix seconds. */
interface Sample {
  time: number;
  totals: Totals | null;
  pending: number | null;
}

interface CallSpend {
  requests: number;
  failed: number;
  cost: number;
  avoided: number;
  avoided_by: Counts;
}
interface Spend {
  days: { day: string; calls: Record<string, CallSpend> }[];
  total: Record<string, CallSpend>;
}

interface Position {
  partition: number;
  offset: number;
  timestamp: string;
}
interface ListedKey {
  key: string;
  position: Position | null;
  pending: number;
  call: string | null;
  cause: string | null;
}
interface KeyPage {
  keys: ListedKey[];
  next: string | null;
}

interface Write {
  key: string;
  type: string;
  field: string | null;
  stored?: { value: string | null; size_bytes: number };
}

interface Explanation {
  key: string;
  previous: unknown;
  position: Position | null;
  writes: Write[];
  unfinished: number;
  calls: Record<
    string,
    { result: unknown; error: string | null; age_seconds: number; reason: string; is_fallback: boolean }
  >;
  pending: { record: unknown; position: Position; age_seconds: number; due_in_seconds: number | null } | null;
  waiting_for: string | null;
  refresh_error: string | null;
}

interface Letter extends Position {
  id: string;
  key: string | null;
  cause: string;
  record: string | null;
  escaped_record?: string;
}

interface LetterPage {
  dead_letters: Letter[];
  next: string | null;
  total: number;
  newest: string | null;
}
interface Cause {
  cause: string;
  count: number;
  is_prefix: boolean;
}
interface Causes {
  causes: Cause[];
  total: number;
  without_key: number;
  is_complete: boolean;
}
interface Queued {
  count: number;
  done: boolean;
}
interface Redriven extends Queued {
  succeeded: number;
  waiting: number;
  died_again: number;
  cause: string | null;
}

interface Rules {
  version: number;
  toml: string;
  history: { version: number; at: string; from: string }[];
}
interface Estimate {
  keys: number;
  keys_on_old_rules: number;
  calls: Counts;
  requests: Counts;
  is_complete: boolean;
}
interface ChangedRules extends Rules {
  backfill: Estimate | null;
}
interface Backfill {
  state: string;
  started_at: string;
  rules_version: number;
  keys: number;
  done: number;
  failed: number;
}

interface Preview {
  records: Counts;
  endpoints: Counts;
  causes: [string, number][];
  blocked: string | null;
  calls: Record<string, { requests: number; at_most: boolean; samples: string[] }>;
}

interface DryRun {
  redefined: string[];
  proposed: Preview | null;
  current: Preview | null;
}

/** What has come of an action. */
interface Notice {
  tone: Tone;
  text: string;
}
type Query = Record<string, string | number | null | undefined>;
