//! Loads the embedded eBPF object, over new maps or over those that an earlier load left pinned.

use super::{
    maps::{self, Capacity, Maps, Words},
    pins::Pins,
};
use crate::sys::mapping::SharedWords;
use anyhow::{Context, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, ArrayOfMaps, MapData, ProgramArray},
    programs::{Program, ProgramInfo, TestRun, TestRunOptions, loaded_programs},
};
use maglev_packet::tables::{LAYOUT_VERSION, Map, jiffy_scale};
use rustix::{
    thread::{CapabilitySet, capabilities},
    time::{ClockId, clock_getres},
};
use std::{
    os::fd::AsFd,
    sync::{Arc, Mutex},
};

static BALANCER: &[u8] = aya::include_bytes_aligned!("balancer.o");
pub(super) static AGENT: &[u8] = aya::include_bytes_aligned!("agent.o");

/// The programs' names, in the object, in the kernel and among the pins.
pub const XDP: &str = "maglev_xdp";
pub const TC: &str = "maglev_tc";
pub const PROBE: &str = "maglev_probe";
const SECOND_STAGE: &str = "maglev_xdp_2";
/// The array through which XDP jumps to that.
const STAGES: &str = "MAGLEV_STAGES";
const CLOCK: &str = "maglev_clock";

pub struct Programs {
    ebpf: Ebpf,
    pub maps: Arc<Maps>,
    pub(super) barrier: Arc<Barrier>,
}

impl Programs {
    /// Loads the object. A pinned map of the size asked for is used as it is. Any other is made
    /// anew and pinned, and a new arena or new counters start as a copy of the old.
    pub(super) fn load(capacity: &Capacity, pins: Option<&Pins>) -> anyhow::Result<Self> {
        let pinned = pins.map(Pinned::open).transpose()?.unwrap_or_default();
        let is_kept = |map| pinned.rows(map) == Some(capacity.rows(map));
        // The coarse clock moves once a jiffy.
        let scale = jiffy_scale(clock_getres(ClockId::MonotonicCoarse).try_into()?);
        // One loader serves both loads, since making one parses all the kernel's types.
        let mut loader = EbpfLoader::new();
        loader.btf(None).override_global("MAGLEV_JIFFY", &scale, true);
        let clock = clock(&mut loader)?;
        for &map in Map::ALL {
            loader.map_max_entries(map.name(), capacity.rows(map));
            if let Some(pins) = pins.filter(|_| is_kept(map)) {
                loader.map_pin_path(map.name(), pins.path(map.name()));
            }
        }
        let mut ebpf = loader.load(BALANCER).context("cannot make the packet path's tables")?;

        let arrays = Map::ALL.iter().map(|&map| words(map, array(&ebpf, map)));
        let maps = Maps::new(arrays.collect::<Result<_, _>>()?, clock);
        for map in [Map::Arena, Map::Counters].into_iter().filter(|&map| !is_kept(map)) {
            maps::fill(maps.words(map), maps::read(pinned.words(map).unwrap_or_default()));
        }
        if pinned.words(Map::Arena).is_none() {
            initialise(&maps)?;
        }
        if let Some(pins) = pins {
            // The arena goes last: it is what says that the rest is whole.
            for &map in Map::ALL.iter().rev().filter(|&&map| !is_kept(map)) {
                pins.replace(map.name(), |path| array(&ebpf, map).pin(path))?;
            }
        }
        let barrier = Barrier::new(&mut ebpf)?;
        Ok(Self { ebpf, maps: Arc::new(maps), barrier: Arc::new(barrier) })
    }

    /// The program called `name`, which passes the verifier the first time that it is asked for.
    pub fn get(&mut self, name: &str) -> anyhow::Result<&mut Program> {
        if name == XDP && self.ebpf.program(XDP).is_some_and(|program| program.fd().is_err()) {
            let stage = verified(&mut self.ebpf, SECOND_STAGE)?.fd()?.try_clone()?;
            let stages = self.ebpf.map_mut(STAGES).context("the object has no stages")?;
            ProgramArray::try_from(stages)?.set(0, &stage, 0)?;
        }
        verified(&mut self.ebpf, name)
    }

    /// Pins a program that has been attached, with what it needs to outlive the daemon.
    pub(super) fn pin(&mut self, name: &str, pins: &Pins) -> anyhow::Result<()> {
        if name == XDP {
            let stages = self.ebpf.map(STAGES).context("the object has no stages")?;
            pins.replace(STAGES, |path| stages.pin(path))?;
        }
        let program = self.get(name)?;
        pins.replace(name, |path| program.pin(path))
    }

    pub(super) fn is_pinned(name: &str, pins: &Pins) -> bool {
        pins.path(name).exists() && (name != XDP || pins.path(STAGES).exists())
    }

    /// Pins the maps again, where their pins have gone. The arena goes last, as in a load.
    pub(super) fn repair_pins(&self, pins: &Pins) -> anyhow::Result<()> {
        for &map in Map::ALL.iter().rev().filter(|map| !pins.path(map.name()).exists()) {
            pins.replace(map.name(), |path| array(&self.ebpf, map).pin(path))?;
        }
        Ok(())
    }

    /// The kernel's id for that program.
    pub(super) fn id(&mut self, name: &str) -> anyhow::Result<u32> {
        Ok(self.get(name)?.info()?.id())
    }
}

/// The program with this id. Finding it takes CAP_SYS_ADMIN.
pub(super) fn loaded(id: u32) -> Option<ProgramInfo> {
    loaded_programs().map_while(Result::ok).find(|program| program.id() == id)
}

pub(super) fn verified<'a>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut Program> {
    let program = ebpf.program_mut(name).with_context(|| format!("no program is named {name}"))?;
    if program.fd().is_err() {
        let loaded = match program {
            Program::Xdp(program) => program.load(),
            Program::SchedClassifier(program) => program.load(),
            _ => bail!("{name} is neither for XDP nor for TC"),
        };
        loaded.with_context(|| {
            format!("the kernel refused {name}, which needs Linux 6.1 or later")
        })?;
    }
    Ok(program)
}

/// Gives empty arrays their version and their secret.
pub(super) fn initialise(maps: &Maps) -> anyhow::Result<()> {
    let mut secret = [0; 8];
    rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
    maps.head().initialise(u64::from_ne_bytes(secret));
    Ok(())
}

fn array(ebpf: &Ebpf, map: Map) -> &MapData {
    match ebpf.map(map.name()) {
        Some(aya::maps::Map::Array(data)) => data,
        _ => unreachable!("the object is built from the same list of arrays"),
    }
}

fn words(map: Map, data: &MapData) -> anyhow::Result<Words> {
    let info = data.info()?;
    ensure!(info.value_size() as usize == map.words() * 8, OTHER_LAYOUT);
    let words = SharedWords::map(data.fd().as_fd(), info.max_entries() as usize * map.words());
    Ok(Box::new(words.with_context(|| format!("cannot map {}", map.name()))?))
}

/// The clock has a load of its own, with arrays of one row, so that it lives as long as the maps.
fn clock(loader: &mut EbpfLoader) -> anyhow::Result<maps::Clock> {
    let mut ebpf = loader.load(BALANCER)?;
    verified(&mut ebpf, CLOCK)?;
    Ok(Box::new(move || {
        let Some(Program::Xdp(program)) = ebpf.program(CLOCK) else {
            unreachable!("it was verified")
        };
        let options = TestRunOptions { data_in: Some(&[0; 64]), ..TestRunOptions::new() };
        program.test_run(options).expect("the clock program runs on any frame").return_value
    }))
}

const OTHER_LAYOUT: &str =
    "the pinned state was left by a version with another layout: `maglev detach` clears it";

/// The arrays that an earlier load left, in the order of [`Map::ALL`]; all of them or none.
#[derive(Default)]
pub(super) struct Pinned(Vec<Words>);

impl Pinned {
    pub fn open(pins: &Pins) -> anyhow::Result<Self> {
        if !pins.has_maps() {
            return Ok(Self::default());
        }
        let open = |&map: &Map| {
            words(map, &MapData::from_pin(pins.path(map.name())).context(OTHER_LAYOUT)?)
        };
        let pinned = Self(Map::ALL.iter().map(open).collect::<Result<_, _>>()?);
        // The version is the arena's first word in every layout.
        let version = pinned.words(Map::Arena).and_then(|arena| maps::read(arena).next());
        ensure!(version == Some(LAYOUT_VERSION), OTHER_LAYOUT);
        Ok(pinned)
    }

    pub fn rows(&self, map: Map) -> Option<u32> {
        self.0.get(map as usize).map(|words| (words.len() / map.words()) as u32)
    }

    fn words(&self, map: Map) -> Option<&[std::sync::atomic::AtomicU64]> {
        self.0.get(map as usize).map(|words| &***words)
    }
}

/// Waits for running programs to finish.
pub(super) struct Barrier(Mutex<ArrayOfMaps<MapData, Array<MapData, u32>>>, Array<MapData, u32>);

impl Barrier {
    fn new(ebpf: &mut Ebpf) -> anyhow::Result<Self> {
        let map = ebpf.take_map("MAGLEV_BARRIER").context("the object has no barrier")?;
        Ok(Self(Mutex::new(map.try_into()?), Array::create(1, 0)?))
    }

    /// Returns once every packet that was being handled at the call is done with.
    pub fn wait(&self) -> anyhow::Result<()> {
        Ok(self.0.lock().expect("no panic under this lock").set(0, &self.1, 0)?)
    }
}

pub(super) fn holds(wanted: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(wanted))
}

/// Fails, with the fix, unless this process may load and attach programs.
pub fn check_privileges() -> anyhow::Result<()> {
    let for_bpf =
        holds(CapabilitySet::SYS_ADMIN) || holds(CapabilitySet::BPF | CapabilitySet::PERFMON);
    ensure!(
        for_bpf && holds(CapabilitySet::NET_ADMIN),
        "the packet path needs privileges: run as root, or grant CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN"
    );
    Ok(())
}

/// How many CPUs need counters: those up to the last one that is online.
pub(super) fn cpus() -> std::io::Result<u32> {
    let online = aya::util::online_cpus().map_err(|(_, error)| error)?;
    Ok(online.into_iter().max().map_or(1, |last| last + 1))
}
