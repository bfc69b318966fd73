//! Reads a DCGM exporter's pages, one after another, into the state of each GPU. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::fleet::scrape::Series;
use crate::observe::{GpuTrouble, Throttle};

/// Any more GPUs on one exporter, or pods on one GPU, are ignored.
const MAX_GPUS: usize = 64;
const MAX_PODS: usize = 64;
/// The exporter samples every 30 s, so a counter that keeps rising seems still for that long.
const THROTTLE_HOLD: Duration = Duration::from_secs(65);
const XID_HOLD: Duration = Duration::from_secs(600);
/// These need a reset or a repair, so their age does not matter.
const LASTING_XIDS: [u16; 7] = [48, 64, 74, 79, 95, 119, 120];
/// About where data-centre GPUs begin to slow themselves, in °C.
const HOT: f64 = 87.0;

/// Each reason's bit in the mask, and its name as a `clock_event`.
const REASONS: [(u64, &str, Throttle); 5] = [
    (0x4, "power_cap", Throttle::PowerCap),
    (0x8, "hw_slowdown", Throttle::Slowdown),
    (0x20, "sw_thermal", Throttle::Thermal),
    (0x40, "hw_thermal", Throttle::Thermal),
    (0x80, "hw_power_brake", Throttle::PowerBrake),
];

#[derive(Clone, Debug, Default)]
pub struct Gpu {
    pub celsius: Option<f64>,
    pub sm_clock_mhz: Option<f64>,
    pub watts: Option<f64>,
    pub trouble: GpuTrouble,
    /// By namespace and name, if the exporter knows them.
    pub(super) pods: BTreeSet<(String, String)>,
    /// Whether any series would show thermal throttling.
    shows_heat: bool,
    thermal_time: Tracked,
    power_time: Tracked,
    last_xid: Tracked,
}

/// A value, and when it was last seen to rise or change.
#[derive(Clone, Copy, Debug, Default)]
struct Tracked {
    value: Option<f64>,
    moved_at: Option<Instant>,
}

/// By index. `before` is what the last page gave.
pub fn read(text: &str, before: &BTreeMap<u32, Gpu>, now: Instant) -> BTreeMap<u32, Gpu> {
    let mut gpus = BTreeMap::<u32, Gpu>::new();
    for series in text.lines().filter(|line| line.starts_with("DCGM_")).filter_map(Series::parse) {
        // DCGM writes numbers just under 2^63 for what it could not read.
        let value = series.value.parse().ok().filter(|value| (0.0..9e18).contains(value));
        if let (Some(index), Some(value)) = (series.number("gpu"), value)
            && (gpus.len() < MAX_GPUS || gpus.contains_key(&index))
        {
            gpus.entry(index).or_default().absorb(&series, value);
        }
    }
    for (index, gpu) in &mut gpus {
        gpu.judge(before.get(index), now);
    }
    gpus
}

impl Gpu {
    fn absorb(&mut self, series: &Series, value: f64) {
        if let Some(pod) = series.label("pod").filter(|pod| !pod.is_empty() && self.pods.len() < MAX_PODS) {
            self.pods.insert((series.label("namespace").unwrap_or("").into(), pod.into()));
        }
        let gauge = Some(value).filter(|value| *value < 1e6);
        match series.name {
            "DCGM_FI_DEV_GPU_TEMP" => self.celsius = gauge,
            "DCGM_FI_DEV_SM_CLOCK" => self.sm_clock_mhz = gauge,
            "DCGM_FI_DEV_POWER_USAGE" => self.watts = gauge,
            "DCGM_FI_DEV_POWER_VIOLATION" => self.power_time.value = Some(value),
            "DCGM_FI_DEV_THERMAL_VIOLATION" => {
                self.thermal_time.value = Some(value);
                self.shows_heat = true;
            }
            "DCGM_FI_DEV_CLOCKS_EVENT_REASONS" | "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS" => {
                self.add_reasons(|bit, _| value as u64 & bit != 0);
            }
            "DCGM_EXP_CLOCK_EVENTS_COUNT" => {
                self.add_reasons(|_, name| value > 0.0 && series.label("clock_event") == Some(name));
            }
            "DCGM_FI_DEV_XID_ERRORS" if value < 1e4 => {
                self.last_xid.value = Some(self.last_xid.value.unwrap_or(0.0).max(value));
            }
            "DCGM_EXP_XID_ERRORS_COUNT" if value > 0.0 => {
                let code = series.label("xid").and_then(|code| code.parse().ok()).filter(|code| *code > 0);
                self.trouble.xid = self.trouble.xid.max(code);
            }
            _ => (),
        }
    }

    fn add_reasons(&mut self, is_on: impl Fn(u64, &str) -> bool) {
        self.shows_heat = true;
        for (bit, name, throttle) in REASONS {
            if is_on(bit, name) {
                self.trouble.add(throttle);
            }
        }
    }

    /// Adds what shows only against the page before.
    fn judge(&mut self, before: Option<&Self>, now: Instant) {
        if let Some(before) = before {
            let has_risen = |old: Option<f64>, new: f64| old.is_some_and(|old| new > old);
            self.thermal_time.follow(before.thermal_time, now, has_risen);
            self.power_time.follow(before.power_time, now, has_risen);
            // This is the last code and no count, and its series may be absent until the first error.
            self.last_xid.follow(before.last_xid, now, |old, new| old != Some(new));
        }
        for (time, throttle) in
            [(self.thermal_time, Throttle::Thermal), (self.power_time, Throttle::PowerCap)]
        {
            if time.moved_within(THROTTLE_HOLD, now) {
                self.trouble.add(throttle);
            }
        }
        if !self.shows_heat && self.celsius.is_some_and(|celsius| celsius >= HOT) {
            self.trouble.add(Throttle::Hot);
        }
        let code = self.last_xid.value.map_or(0, |code| code as u16);
        if LASTING_XIDS.contains(&code) || code > 0 && self.last_xid.moved_within(XID_HOLD, now) {
            self.trouble.xid = Some(code);
        }
    }
}

impl Tracked {
    fn follow(&mut self, before: Self, now: Instant, has_moved: impl Fn(Option<f64>, f64) -> bool) {
        let has_moved = self.value.is_some_and(|value| has_moved(before.value, value));
        self.moved_at = if has_moved { Some(now) } else { before.moved_at };
    }

    fn moved_within(self, time: Duration, now: Instant) -> bool {
        self.moved_at.is_some_and(|at| now < at + time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is wrong after each page. A page is a time in seconds and one series of GPU 0.
    fn troubles(name: &str, pages: &[(u64, &str)]) -> Vec<String> {
        let (start, mut gpus) = (Instant::now(), BTreeMap::new());
        let each = pages.iter().map(|(seconds, value)| {
            let text =
                format!("# HELP x\nDCGM_FI_DEV_{name}{{gpu=\"0\",modelName=\"NVIDIA H100\"}} {value}\n");
            gpus = read(&text, &gpus, start + Duration::from_secs(*seconds));
            gpus.get(&0).and_then(|gpu| gpu.trouble.words()).unwrap_or_default()
        });
        each.collect()
    }

    #[test]
    fn a_mask_names_its_reasons_and_idleness_is_none() {
        let pages = ["1", "4", "32", "136", "9223372036854775794", "NaN", "-1"].map(|mask| (0, mask));
        let expected = ["", "power-cap", "thermal", "power-brake slowdown", "", "", ""];
        assert_eq!(troubles("CLOCKS_EVENT_REASONS", &pages), expected);
        assert_eq!(troubles("CLOCK_THROTTLE_REASONS", &pages), expected);
    }

    #[test]
    fn a_counter_counts_while_it_rises_and_not_for_its_past_or_a_reset() {
        let pages = [(0, "5e9"), (30, "6e9"), (60, "6e9"), (100, "6e9"), (130, "0")];
        assert_eq!(troubles("THERMAL_VIOLATION", &pages), ["", "thermal", "thermal", "", ""]);
    }

    #[test]
    fn an_xid_counts_while_it_is_recent_or_if_it_lasts() {
        let pages = [(0, "31"), (30, "43"), (600, "43"), (700, "43"), (730, "79"), (9000, "79"), (9030, "0")];
        assert_eq!(troubles("XID_ERRORS", &pages), ["", "xid-43", "xid-43", "", "xid-79", "xid-79", ""]);
    }

    #[test]
    fn heat_is_a_guess_only_where_nothing_better_is_reported() {
        assert_eq!(troubles("GPU_TEMP", &[(0, "70"), (30, "90")]), ["", "hot"]);
        let text = "DCGM_FI_DEV_GPU_TEMP{gpu=\"0\"} 90\n\
                    DCGM_EXP_CLOCK_EVENTS_COUNT{gpu=\"0\",clock_event=\"power_cap\"} 3\n\
                    DCGM_EXP_CLOCK_EVENTS_COUNT{gpu=\"0\",clock_event=\"hw_thermal\"} 0\n\
                    DCGM_EXP_XID_ERRORS_COUNT{gpu=\"0\",xid=\"13\"} 1\n";
        let gpus = read(text, &BTreeMap::new(), Instant::now());
        assert_eq!(gpus[&0].trouble.words().unwrap(), "power-cap xid-13");
    }
}
