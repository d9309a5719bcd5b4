//! The way of one frame through the balancer.
//!
//! ```text
//! fast ─► classify ─┬─► direct ──────────────────┬─► reply
//!                   ├─► nat_open ─► nat_forward ─┤
//!                   └─────────────► nat_forward ─┘
//! ```
//!
//! Any stage can end with a verdict, or go to `reply`. [`fast`] handles the common case, and leaves every other frame
//! unchanged. The other stages share a [`Context`], and each names the next. No stage calls
//! another, so each has all of eBPF's small stack.
//!
//! At XDP each stage is a program of its own, reached by a tail call. XDP has no `nat_open` and no
//! `reply`, and passes those frames to TC. At TC, and natively, [`after_fast`] calls the stages in
//! turn. TC makes no tail calls, because the kernel empties a program array once nobody holds it
//! open or pinned, and TC must go on forwarding even then.

mod choose;
mod classify;
mod context;
mod direct;
mod fast;
mod flow;
mod nat_forward;
mod nat_lookup;
mod nat_open;
mod ports;
pub mod probe;
mod reply;
mod target;

pub use classify::locate;
pub use context::{Context, Stage};
pub use fast::fast;

use crate::state::{Arrays, Map};
use crate::verdict::Verdict;
use crate::wire::Frame;

impl Stage {
    /// Runs this stage. If it gives no verdict, [`Context::next`] names the stage that follows.
    #[inline(always)]
    pub fn run(
        self,
        frame: &mut impl Frame,
        arrays: &impl Arrays,
        context: &mut Context,
    ) -> Option<Verdict> {
        let verdict = match self {
            Self::Classify => classify::run(frame, arrays, context),
            Self::Direct => direct::run(frame, arrays, context),
            Self::NatOpen | Self::NatForward if !arrays.has(Map::Sessions) => Some(Verdict::FAILED),
            Self::NatOpen => nat_open::run(frame, arrays, context),
            Self::NatForward => nat_forward::run(frame, arrays, context),
            Self::Reply => Some(reply::run(frame, arrays, context)),
        };
        if let Some(Verdict::Drop(reason)) = verdict {
            context.count_drop(arrays, reason);
        }
        verdict
    }
}

/// Runs the stages that a frame needs if [`fast`] gave no verdict.
#[inline(always)]
pub fn after_fast(frame: &mut impl Frame, arrays: &impl Arrays, context: &mut Context) -> Verdict {
    /// Each stage gets a function, and so a stack frame, of its own.
    macro_rules! in_turn {
        ($($stage:ident),*) => {$({
            #[inline(never)]
            fn run(frame: &mut impl Frame, arrays: &impl Arrays, context: &mut Context) -> Option<Verdict> {
                Stage::$stage.run(frame, arrays, context)
            }
            if context.next == Stage::$stage && let Some(verdict) = run(frame, arrays, context) {
                return verdict;
            }
        })*};
    }
    context.next = Stage::Classify;
    in_turn!(Classify, Direct, NatOpen, NatForward, Reply);
    Verdict::FAILED
}

/// Decides what becomes of a frame, and rewrites it to suit. This is the entry for native code.
pub fn balance(frame: &mut impl Frame, arrays: &impl Arrays) -> Verdict {
    fast(frame, arrays).unwrap_or_else(|| after_fast(frame, arrays, &mut { Context::EMPTY }))
}
