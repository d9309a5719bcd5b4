//! The committed eBPF objects, and the stack that their programs use as Linux 6.1 counts it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::Path;

use aya_obj::generated::{
    BPF_ADD, BPF_ALU64, BPF_CALL, BPF_DW, BPF_JMP, BPF_LD, BPF_LDX, BPF_PSEUDO_CALL,
    BPF_PSEUDO_FUNC, BPF_ST, BPF_STX, bpf_insn,
};

/// The most stack that a call chain may use. The kernel allows 512 bytes, and the rest is kept
/// free for later features.
pub const STACK_BUDGET: u32 = 384;

/// The register that points to the top of a function's stack frame.
const FRAME_POINTER: u8 = 10;

/// The contents of each object in `src/kernel`.
pub fn objects() -> Vec<Vec<u8>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../src/kernel");
    let paths = folder.read_dir().expect("src/kernel").map(|entry| entry.expect("a file").path());
    let paths = paths.filter(|path| path.extension().is_some_and(|extension| extension == "o"));
    let objects: Vec<_> = paths.map(|path| std::fs::read(path).expect("an object")).collect();
    assert!(!objects.is_empty(), "{} has no objects", folder.display());
    objects
}

/// One program's functions, in the order in which the verifier lists them. The entry point is
/// first.
pub struct CallGraph(pub Vec<Function>);

pub struct Function {
    pub name: String,
    /// The bytes of stack that the instructions refer to. The verifier's figure can be lower,
    /// since it leaves out code that cannot run.
    pub stack: u32,
    /// Whether it calls `bpf_loop`.
    pub has_loop: bool,
    /// The indices of the functions that it calls, or gives to `bpf_loop`. A tail call is not
    /// among them, since its target starts with an empty stack.
    callees: Vec<usize>,
}

impl CallGraph {
    /// The call graph of each program in `object`, by the program's name.
    pub fn of_each_program(object: &[u8]) -> BTreeMap<String, Self> {
        let mut object = aya_obj::Object::parse(object).expect("an eBPF object");
        let names: HashMap<_, _> = (object.functions.values())
            .filter_map(|f| Some((f.func_info.func_info.first()?.type_id, short_name(&f.name))))
            .collect();
        // This appends to each program the functions that it uses, as the loader does.
        let sections = object.functions.keys().map(|&(section, _)| section).collect();
        object.relocate_calls(&sections).expect("calls that can be linked");
        let graph = |program: &aya_obj::Program| {
            Self::new(&object.functions[&program.function_key()], &names)
        };
        object.programs.iter().map(|(name, program)| (name.clone(), graph(program))).collect()
    }

    /// `names` has each function's name by the id of its type.
    fn new(program: &aya_obj::Function, names: &HashMap<u32, String>) -> Self {
        let (code, infos) = (&program.instructions, &program.func_info.func_info);
        let starts: Vec<_> = infos.iter().map(|info| info.insn_off as usize).collect();
        let function = |(n, &start): (usize, &usize)| {
            let end = starts.get(n + 1).copied().unwrap_or(code.len());
            let targets = (start..end).filter(|&at| is_call(&code[at]) || is_callback(&code[at]));
            let targets = targets.map(|at| (at + 1).wrapping_add_signed(code[at].imm as isize));
            let callees = targets.map(|at| starts.binary_search(&at).expect("a function's start"));
            Function {
                name: names[&infos[n].type_id].clone(),
                stack: stack_of(&code[start..end]),
                has_loop: code[start..end].iter().any(is_callback),
                callees: callees.collect(),
            }
        };
        Self(starts.iter().enumerate().map(function).collect())
    }

    /// Every call chain from the entry point to a function that calls none, the deepest first.
    pub fn chains(&self) -> Vec<CallChain<'_>> {
        let (mut chains, mut unfinished) = (Vec::new(), vec![vec![&self.0[0]]]);
        while let Some(chain) = unfinished.pop() {
            let mut callees = chain[chain.len() - 1].callees.clone();
            callees.sort_unstable();
            callees.dedup();
            unfinished.extend(callees.iter().map(|&n| [&chain[..], &[&self.0[n]]].concat()));
            if callees.is_empty() {
                chains.push(CallChain(chain));
            }
        }
        chains.sort_by_key(|chain| std::cmp::Reverse(chain.stack()));
        chains
    }
}

pub struct CallChain<'a>(Vec<&'a Function>);

impl CallChain<'_> {
    /// Linux 6.1 rounds each frame up to 32 bytes, even an empty one: see `check_max_stack_depth`.
    pub fn stack(&self) -> u32 {
        self.0.iter().map(|function| function.stack.max(1).next_multiple_of(32)).sum()
    }
}

impl fmt::Display for CallChain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let frames: Vec<_> = self.0.iter().map(|f| format!("{} ({})", f.name, f.stack)).collect();
        write!(f, "{} bytes: {}", self.stack(), frames.join(" > "))
    }
}

fn is_call(instruction: &bpf_insn) -> bool {
    u32::from(instruction.code) == BPF_JMP | BPF_CALL
        && u32::from(instruction.src_reg()) == BPF_PSEUDO_CALL
}

/// Whether it loads a function's address.
fn is_callback(instruction: &bpf_insn) -> bool {
    u32::from(instruction.code) == BPF_LD | BPF_DW
        && u32::from(instruction.src_reg()) == BPF_PSEUDO_FUNC
}

/// The lowest address in its frame that a function reads, writes or makes a pointer to.
fn stack_of(code: &[bpf_insn]) -> u32 {
    let offset = |pair: &[bpf_insn]| match u32::from(pair[0].code & 7) {
        BPF_LDX if pair[0].src_reg() == FRAME_POINTER => pair[0].off.into(),
        BPF_ST | BPF_STX if pair[0].dst_reg() == FRAME_POINTER => pair[0].off.into(),
        // The compiler makes a pointer by copying the frame pointer, and then adding to the copy.
        BPF_ALU64 if pair[0].src_reg() == FRAME_POINTER => {
            assert_eq!(u32::from(pair[1].code), BPF_ALU64 | BPF_ADD, "a pointer to the stack");
            pair[1].imm
        }
        _ => 0,
    };
    code.windows(2).map(offset).min().unwrap_or(0).unsigned_abs()
}

/// The last two parts of a function's path, without type arguments.
fn short_name(symbol: &str) -> String {
    let full = format!("{:#}", rustc_demangle::demangle(symbol));
    let path = full.split("::<").next().unwrap_or_default().replace(['<', '>'], "");
    let parts: Vec<_> = path.split("::").collect();
    parts[parts.len().saturating_sub(2)..].join("::")
}
