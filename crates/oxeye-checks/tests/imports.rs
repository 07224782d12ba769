//! Imports point one way: among the client's layers, and among every crate's top-level modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};

/// Each layer of the client, with the last of this list that it may import.
const LAYERS: [(&str, &str); 10] = [
    ("types", "types"),
    ("runtime", "types"),
    ("transport", "runtime"),
    ("stream", "transport"),
    ("cluster", "stream"),
    ("session", "cluster"),
    ("watch", "cluster"),
    ("requests", "session"),
    ("recipes", "requests"),
    ("api", "recipes"),
];

/// What each top-level module names of the others, with one file that does so.
type Imports = BTreeMap<String, BTreeMap<String, PathBuf>>;

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn tokens(file: &Path) -> Vec<TokenTree> {
    let text = std::fs::read_to_string(file).unwrap();
    text.parse::<TokenStream>().unwrap().into_iter().collect()
}

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

/// The first names of the paths in `token`, which is one name or a list in braces.
fn first_names(token: &TokenTree) -> Vec<String> {
    let TokenTree::Group(list) = token else { return vec![token.to_string()] };
    let list: Vec<_> = list.stream().into_iter().collect();
    let paths = list.split(|token| is(Some(token), ","));
    paths.filter_map(<[_]>::first).flat_map(first_names).collect()
}

/// The names that `code`, in a module this deep, takes from the crate's root.
fn root_names(code: &[TokenTree], depth: usize) -> Vec<String> {
    let mut names = Vec::new();
    for (at, token) in code.iter().enumerate() {
        let steps = |word| code[at..].chunks(3).take_while(|it| is(it.first(), word)).count();
        let to_root = if steps("crate") == 1 { 1 } else { depth };
        if let TokenTree::Group(group) = token {
            let is_module = at >= 2 && is(code.get(at - 2), "mod");
            // A unit test may drive its module through the whole crate.
            if !(is_module && is(code.get(at - 1), "tests")) {
                let inner: Vec<_> = group.stream().into_iter().collect();
                names.extend(root_names(&inner, depth + usize::from(is_module)));
            }
        } else if (steps("crate") == 1 || steps("super") == depth) && is(code.get(at + 1), ":") {
            names.extend(code.get(at + 3 * to_root).into_iter().flat_map(first_names));
        }
    }
    names
}

/// The module behind each name that the root imports or exports.
fn reexports(root: &[TokenTree]) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for statement in root.split(|token| is(Some(token), ";")) {
        let Some(at) = statement.iter().position(|token| is(Some(token), "use")) else { continue };
        let is_own = is(statement.get(at + 1), "crate") || is(statement.get(at + 1), "self");
        let module = statement[at + if is_own { 4 } else { 1 }].to_string();
        let names = first_names(statement.last().unwrap());
        found.extend(names.into_iter().map(|name| (name, module.clone())));
    }
    found
}

fn files(path: &Path, found: &mut Vec<PathBuf>) {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.for_each(|entry| files(&entry.unwrap().path(), found)),
        Err(_) => found.extend(path.extension().filter(|it| *it == "rs").map(|_| path.into())),
    }
}

fn imports(source: &Path) -> Imports {
    let (mut all, mut imports, mut behind) = (Vec::new(), Imports::new(), BTreeMap::new());
    files(source, &mut all);
    for file in all {
        let path = file.strip_prefix(source).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap().to_owned();
        if ["lib", "main"].contains(&&*module) {
            behind = reexports(&tokens(&file));
            continue;
        }
        let depth = path.iter().count() - usize::from(path.ends_with("mod"));
        let named = root_names(&tokens(&file), depth).into_iter().map(|name| (name, file.clone()));
        imports.entry(module).or_default().extend(named);
    }
    let modules: BTreeSet<_> = imports.keys().cloned().collect();
    for (module, named) in &mut imports {
        let resolve = |(name, file)| (behind.get(&name).cloned().unwrap_or(name), file);
        *named = std::mem::take(named).into_iter().map(resolve).collect();
        named.retain(|name, _| name != module && modules.contains(name));
    }
    imports
}

/// The imports that are left when all modules outside circles are taken away.
fn circles(mut imports: Imports) -> Imports {
    loop {
        let imported: BTreeSet<_> = imports.values().flat_map(BTreeMap::keys).cloned().collect();
        let before = imports.len();
        imports.retain(|module, named| !named.is_empty() && imported.contains(module));
        let left: BTreeSet<_> = imports.keys().cloned().collect();
        imports.values_mut().for_each(|named| named.retain(|name, _| left.contains(name)));
        if imports.len() == before {
            return imports;
        }
    }
}

#[test]
fn each_layer_of_the_client_imports_only_those_that_it_may() {
    let imports = imports(&crates().join("oxeye/src"));
    assert!(
        imports.keys().eq(BTreeMap::from(LAYERS).keys()),
        "the layers are {:?}",
        imports.keys()
    );
    assert!(imports["api"].contains_key("recipes"));
    let rank = |layer: &str| LAYERS.iter().position(|(name, _)| *name == layer);
    for (layer, last) in LAYERS {
        for (imported, file) in &imports[layer] {
            assert!(rank(imported) <= rank(last), "{} imports `{imported}`", file.display());
        }
    }
}

#[test]
fn no_crate_has_a_circle_of_top_level_modules() {
    let sources = std::fs::read_dir(crates()).unwrap().map(|it| it.unwrap().path().join("src"));
    let found: Vec<_> =
        sources.map(|it| circles(imports(&it))).filter(|it| !it.is_empty()).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_circle_is_found_through_a_reexport_and_through_super() {
    let source = tempfile::tempdir().unwrap();
    std::fs::create_dir(source.path().join("b")).unwrap();
    let write = |name, text| std::fs::write(source.path().join(name), text).unwrap();
    write("lib.rs", "mod a; mod b; mod c; pub use b::{One, Two};");
    write("a.rs", "use crate::{Two, c::Three};");
    write("c.rs", "/// [`crate::a`]\nmod inner { use super::a; }");
    write("b/inner.rs", "fn f() { super::a(); }");
    assert!(circles(imports(source.path())).is_empty());
    write("b/inner.rs", "fn f() { g!(super::super::a::h()); }");
    assert!(circles(imports(source.path())).keys().eq(["a", "b"]));
}
