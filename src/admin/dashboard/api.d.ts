// The parts of the balancer's replies that the dashboard reads.

type State = "up" | "standby" | "checking" | "draining" | "ejected" | "down" | "removed";
type Counter = "packets_in" | "packets_out" | "bytes_in" | "bytes_out" | "flows";
type Traffic = Record<Counter, number> & { live_flows: number | null };
type Drops = Record<string, number>;

interface Stop {
  name: string;
  address: string;
  state: State;
}

interface Backend extends Stop {
  failure: string | null;
  unchecked: boolean;
  weight: number;
  share: number;
  traffic: Traffic;
}

interface Service {
  name: string;
  listen: string;
  protocol: string;
  forward: string;
  algorithm: string;
  table_size: number;
  fingerprint: string | null;
  starting: boolean;
  warnings: string[];
  traffic: Traffic;
  drops: Drops;
  backends: Backend[];
}

interface Status {
  version: string;
  started: number;
  ready: boolean;
  reload_error: string | null;
  services: Service[];
  drops: Drops;
  flow_table: { used: number; capacity: number } | null;
  events: { time: string; warning: boolean; text: string }[];
}

interface Strip {
  slots: number[];
  owners: string[];
  shift: { seconds_ago: number; before: string[]; moved: number[] } | null;
}

interface Overview {
  services: { name: string; serving: number; failing: number; backends: number }[];
  status: Status;
  strip: Strip | null;
}

interface Explanation {
  hash: string;
  hash_on: string;
  slot: number | null;
  passed_over: Stop[];
  backend: Stop | null;
  fallbacks: Stop[];
  notes: string[];
}
