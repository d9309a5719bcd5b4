//! Runs the eBPF driver before one program under test.

use super::script::Script;
use anyhow::{Context, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, ProgramArray},
    programs::{ProgramFd, TestRun, TestRunOptions, Xdp},
};

const XDP_TX: u32 = 3;

#[expect(unsafe_code, reason = "aya asks for it")]
// SAFETY: it is plain integers with no padding.
unsafe impl aya::Pod for Script {}

pub struct Driver {
    ebpf: Ebpf,
    name: &'static str,
    len: usize,
}

impl Driver {
    /// A driver for `target`, or for the baseline.
    pub fn new(target: Option<&ProgramFd>) -> anyhow::Result<Self> {
        // Only the kernel knows whether the target handles jumbo frames.
        Self::named("driver", target).or_else(|_| Self::named("driver_frags", target))
    }

    fn named(name: &'static str, target: Option<&ProgramFd>) -> anyhow::Result<Self> {
        let mut ebpf = EbpfLoader::new().btf(None).load(aya::include_bytes_aligned!("driver.o"))?;
        let mut load = |name| {
            let program: &mut Xdp =
                ebpf.program_mut(name).context("no such program")?.try_into()?;
            program.load()?;
            anyhow::Ok(program.fd()?.try_clone()?)
        };
        let (_, swap) = (load(name)?, load("swap")?);
        let mut jump = ProgramArray::try_from(ebpf.map_mut("TARGET").context("no target")?)?;
        jump.set(0, target.unwrap_or(&swap), 0).context("that is not an XDP program")?;
        Ok(Self { ebpf, name, len: 0 })
    }

    pub fn set(&mut self, script: &Script) -> anyhow::Result<()> {
        self.len = script.len as usize;
        Ok(Array::<_, Script>::try_from(self.ebpf.map_mut("SCRIPT").context("no script")?)?
            .set(0, script, 0)?)
    }

    pub fn set_list(&mut self, list: &[[u32; 3]]) -> anyhow::Result<()> {
        let mut map =
            Array::<_, [u32; 3]>::try_from(self.ebpf.map_mut("LIST").context("no list")?)?;
        Ok((0..).zip(list).try_for_each(|(index, additions)| map.set(index, additions, 0))?)
    }

    /// The mean nanoseconds of so many packets, the last of which must be forwarded.
    pub fn time(&self, packets: u32) -> anyhow::Result<f64> {
        let program: &Xdp = self.ebpf.program(self.name).context("no driver")?.try_into()?;
        let frame = vec![0; self.len];
        let options =
            TestRunOptions { data_in: Some(&frame), repeat: packets, ..TestRunOptions::new() };
        let result = program.test_run(options)?;
        ensure!(
            result.return_value == XDP_TX,
            "the program did not forward: XDP action {}",
            result.return_value
        );
        Ok(result.duration.as_nanos() as f64)
    }
}
