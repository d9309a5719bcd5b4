//! Loads the embedded eBPF object, over new maps or over those that an earlier load left pinned.

use super::{
    maps::{self, Capacity, Clock, Maps},
    pinned::{self, PinnedMaps},
    pins::Pins,
};
use anyhow::{Context, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, ArrayOfMaps, MapData, ProgramArray},
    programs::{Program, ProgramInfo, TestRun, TestRunOptions, loaded_programs},
};
use maglev_packet::{
    stages::Stage,
    state::{Map, clock::jiffy_scale, nat},
};
use rustix::{
    thread::{CapabilitySet, capabilities},
    time::{ClockId, clock_getres},
};
use std::sync::{Arc, Mutex};

static BALANCER: &[u8] = aya::include_bytes_aligned!("balancer.o");
pub(super) static AGENT: &[u8] = aya::include_bytes_aligned!("agent.o");

/// The programs' names, in the object, in the kernel and among the pins.
pub const XDP: &str = "maglev_xdp";
pub const TC: &str = "maglev_tc";
pub const PROBE: &str = "maglev_probe";
/// The programs that XDP reaches by tail calls, and the array that holds them.
const XDP_STAGES: [(Stage, &str); 3] = [
    (Stage::Classify, "maglev_classify"),
    (Stage::Direct, "maglev_direct"),
    (Stage::NatForward, "maglev_nat"),
];
const STAGES: &str = "MAGLEV_STAGES";
const JIFFY: &str = "MAGLEV_JIFFY";
const CLOCK: &str = "maglev_clock";

pub struct Programs {
    ebpf: Ebpf,
    pub maps: Arc<Maps>,
    pub(super) barrier: Arc<Barrier>,
}

impl Programs {
    /// Loads the object. A pinned map is used as it is if `capacity` allows. Any other is made anew,
    /// and a new arena or new counters start as a copy of the old. Nothing is pinned here.
    pub(super) fn load(capacity: &Capacity, pins: &Pins) -> anyhow::Result<Self> {
        let pinned = PinnedMaps::open(pins)?;
        let is_kept = |map| capacity.keeps(map, |map| pinned.rows(map));
        let (mut loader, scale) = (EbpfLoader::new(), kernel_jiffy_scale()?);
        let clock = kernel_clock(loader.btf(None).override_global(JIFFY, &scale, true))?;
        let kept = Map::ALL.iter().filter(|&&map| is_kept(map));
        let programs = Self::new(loader, capacity, clock, kept.map(|&map| (map, pins)))?;

        let maps = &programs.maps;
        for map in
            [Map::Arena, Map::Counters, Map::ServiceDrops].into_iter().filter(|&map| !is_kept(map))
        {
            maps::fill(maps.words(map), maps::read(pinned.words(map)));
        }
        // A daemon that is killed while it pins new tables may leave sessions without their index.
        if is_kept(Map::Sessions) && !is_kept(Map::SessionIndex) {
            nat::rebuild_index(&maps.at_this_second());
        }
        if pinned.rows(Map::Arena) == 0 {
            let mut secret = [0; 8];
            rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
            maps.root_row().initialise(u64::from_ne_bytes(secret));
        }
        Ok(programs)
    }

    /// Loads the object over new maps. With a `test_clock`, the programs' time is whatever was last
    /// given to [`Self::set_test_time`].
    pub(super) fn unpinned(capacity: &Capacity, test_clock: Option<Clock>) -> anyhow::Result<Self> {
        let mut loader = EbpfLoader::new();
        let scale = if test_clock.is_some() { 0 } else { kernel_jiffy_scale()? };
        loader.btf(None).override_global(JIFFY, &scale, true);
        let clock = test_clock.map_or_else(|| kernel_clock(&mut loader), Ok)?;
        Self::new(loader, capacity, clock, [].into_iter())
    }

    /// It takes the loader that made the clock, since making a loader parses all the kernel's types.
    fn new<'a>(
        loader: EbpfLoader,
        capacity: &Capacity,
        clock: Clock,
        kept: impl Iterator<Item = (Map, &'a Pins)>,
    ) -> anyhow::Result<Self> {
        let rows: Vec<_> = Map::ALL.iter().map(|&map| capacity.rows(map)).collect();
        let names: Vec<_> = Map::ALL.iter().map(|&map| pinned::name(map)).collect();
        let mut loader = loader;
        loader.override_global("MAGLEV_ROWS", &rows[..], true);
        names.iter().zip(&rows).for_each(|(name, &rows)| _ = loader.map_max_entries(name, rows));
        for (map, pins) in kept {
            let name = &names[map as usize];
            loader.map_pin_path(name, pins.path(name));
        }
        let mut ebpf = loader.load(BALANCER).context("cannot make the packet path's tables")?;
        let arrays = Map::ALL.iter().map(|&map| pinned::words(map, array(&ebpf, map)));
        let maps = Maps::new(arrays.collect::<Result<_, _>>()?, clock);
        let barrier = Barrier::new(&mut ebpf)?;
        Ok(Self { ebpf, maps: Arc::new(maps), barrier: Arc::new(barrier) })
    }

    pub fn set_test_time(&mut self, now: u32) -> anyhow::Result<()> {
        let variables = self.ebpf.map_mut(".bss").context("the object has no variables")?;
        Ok(Array::try_from(variables)?.set(0, now, 0)?)
    }

    /// The program called `name`, which passes the verifier the first time that it is asked for.
    pub fn get(&mut self, name: &str) -> anyhow::Result<&mut Program> {
        if name == XDP && !self.is_verified(XDP) {
            for (stage, name) in XDP_STAGES {
                let program = verified(&mut self.ebpf, name)?.fd()?.try_clone()?;
                let stages = self.ebpf.map_mut(STAGES).context("the object has no stages")?;
                ProgramArray::try_from(stages)?.set(stage as u32, &program, 0)?;
            }
        }
        verified(&mut self.ebpf, name)
    }

    pub(super) fn is_verified(&self, name: &str) -> bool {
        self.ebpf.program(name).is_some_and(|program| program.fd().is_ok())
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

    /// Pins each map, unless it is pinned already. The arena goes last, since a start takes it to
    /// mean that the others are there.
    pub(super) fn pin_maps(&self, pins: &Pins) -> anyhow::Result<()> {
        Map::ALL.iter().rev().try_for_each(|&map| pinned::pin(pins, map, array(&self.ebpf, map)))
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

fn kernel_jiffy_scale() -> anyhow::Result<u64> {
    // The coarse clock moves once a jiffy.
    Ok(jiffy_scale(clock_getres(ClockId::MonotonicCoarse).try_into()?))
}

fn array(ebpf: &Ebpf, map: Map) -> &MapData {
    match ebpf.map(&pinned::name(map)) {
        Some(aya::maps::Map::Array(data)) => data,
        _ => unreachable!("the object is built from the same list of arrays"),
    }
}

/// The clock has a load of its own, with arrays of one row, so that it lives as long as the maps.
fn kernel_clock(loader: &mut EbpfLoader) -> anyhow::Result<Clock> {
    let mut ebpf = loader.load(BALANCER)?;
    verified(&mut ebpf, CLOCK)?;
    Ok(Arc::new(move || {
        let Some(Program::Xdp(program)) = ebpf.program(CLOCK) else {
            unreachable!("it was verified")
        };
        let options = TestRunOptions { data_in: Some(&[0; 64]), ..TestRunOptions::new() };
        program.test_run(options).expect("the clock program runs on any frame").return_value
    }))
}

/// Waits for running programs to finish.
pub(super) struct Barrier(Mutex<ArrayOfMaps<MapData, Array<MapData, u32>>>, Array<MapData, u32>);

impl Barrier {
    fn new(ebpf: &mut Ebpf) -> anyhow::Result<Self> {
        let map = ebpf.take_map("MAGLEV_BARRIER").context("the object has no barrier")?;
        Ok(Self(Mutex::new(map.try_into()?), Array::create(1, 0)?))
    }

    /// Returns once every packet that was being handled at the call has been finished.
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
