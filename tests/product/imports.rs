//! The top-level modules of a crate form layers: none imports a module that imports it.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// For each top-level module, the others that it uses, each with one file that does so.
type Imports = BTreeMap<String, BTreeMap<String, String>>;

fn tokens(source: &str) -> Vec<TokenTree> {
    source.parse::<TokenStream>().unwrap().into_iter().collect()
}

/// The first name of a path, or of each path in a `{...}` group.
fn first_names(path: &TokenTree) -> Vec<String> {
    let TokenTree::Group(group) = path else { return vec![path.to_string()] };
    let inside: Vec<_> = group.stream().into_iter().collect();
    let paths = inside.split(|token| token.to_string() == ",");
    paths.filter_map(<[_]>::first).flat_map(first_names).collect()
}

/// The names in the crate's root that `code` refers to, by `crate::` or by enough `super::`.
/// `depth` is how many modules deep the code is.
fn names_in_root(code: &[TokenTree], depth: usize) -> BTreeSet<String> {
    let is = |at: usize, text: &str| match code.get(at) {
        Some(TokenTree::Group(_)) | None => false,
        Some(token) => token.to_string() == text,
    };
    // A name and `::` are three tokens.
    let is_prefix = |at: usize, name| is(at, name) && is(at + 1, ":") && is(at + 2, ":");
    let mut names = BTreeSet::new();
    for (at, token) in code.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_module = group.delimiter() == Delimiter::Brace && at >= 2 && is(at - 2, "mod");
            let inside: Vec<_> = group.stream().into_iter().collect();
            names.extend(names_in_root(&inside, depth + usize::from(is_module)));
        } else if is_prefix(at, "crate") {
            names.extend(first_names(&code[at + 3]));
        } else if (0..depth).all(|level| is_prefix(at + 3 * level, "super")) {
            names.extend(first_names(&code[at + 3 * depth]));
        }
    }
    names
}

/// For each name in the crate's root, the module that it is or that it is re-exported from.
fn modules_by_name(root: &str) -> BTreeMap<String, String> {
    let mut modules = BTreeMap::new();
    for item in tokens(root).split(|token| token.to_string() == ";") {
        let mut rest =
            item.iter().map(ToString::to_string).skip_while(|t| t != "mod" && t != "use");
        let (Some(module), Some(last)) = (rest.nth(1), item.last()) else { continue };
        modules.extend(first_names(last).into_iter().map(|name| (name, module.clone())));
    }
    modules
}

/// `files` has each source file's text, by its path under `src`.
fn imports(files: &BTreeMap<String, String>) -> Imports {
    let (modules, mut imports) = (modules_by_name(&files["lib.rs"]), Imports::new());
    for (file, source) in files {
        let path = file.trim_end_matches(".rs").trim_end_matches("/mod");
        let own = path.split('/').next().unwrap();
        for name in names_in_root(&tokens(source), path.split('/').count()) {
            let used = modules.iter().filter(|&(known, _)| name == *known || name == "*");
            for (_, module) in used.filter(|&(_, module)| module != own) {
                imports.entry(own.into()).or_default().insert(module.clone(), file.clone());
            }
        }
    }
    imports
}

/// The imports that are part of a circle.
fn circular(imports: &Imports) -> Vec<String> {
    let leads_to = |from: &String, to: &String| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            let used = imports.get(module).into_iter().flat_map(BTreeMap::keys);
            next.extend(used.filter(|&used| seen.insert(used)));
        }
        seen.contains(to)
    };
    let all = imports.iter().flat_map(|(own, used)| used.iter().map(move |used| (own, used)));
    let circular = all.filter(|(own, (used, _))| leads_to(used, own));
    circular.map(|(_, (used, file))| format!("{file} imports {used}")).collect()
}

fn read_sources(root: &Path, folder: &Path, files: &mut BTreeMap<String, String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            read_sources(root, &path, files);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let name = path.strip_prefix(root).unwrap().display().to_string();
            files.insert(name, fs::read_to_string(&path).unwrap());
        }
    }
}

#[track_caller]
fn assert_no_circle(folder: &str) {
    let (root, mut files) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), BTreeMap::new());
    read_sources(&root, &root, &mut files);
    let imports = imports(&files);
    assert!(imports.len() > 1, "no imports were found in {folder}");
    let circular = circular(&imports);
    assert!(circular.is_empty(), "{folder} has a circle of imports:\n{}", circular.join("\n"));
}

#[test]
fn the_balancers_modules_have_no_circle() {
    assert_no_circle("src");
}

#[test]
fn the_packet_paths_modules_have_no_circle() {
    assert_no_circle("crates/packet/src");
}

#[test]
fn a_circle_is_found_however_its_imports_are_written() {
    let files = [
        ("lib.rs", "mod a; pub mod b; mod c; mod d; pub use c::{First, Second};"),
        ("a/mod.rs", "use crate::{d, b::{x, y}}; // crate::c"),
        ("b/inner.rs", "use super::a; fn f() { call!(crate::Second::new()) }"),
        ("c.rs", "mod tests { use super::*; use super::super::a::X; }"),
        ("d.rs", "pub(crate) fn f() { \"crate::a\" }"),
    ];
    let files = files.map(|(name, source)| (name.into(), source.into())).into();
    let expected = ["a/mod.rs imports b", "b/inner.rs imports c", "c.rs imports a"];
    assert_eq!(circular(&imports(&files)), expected);
}
