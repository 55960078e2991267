//! The texts that a config is made of: its file, those that `include` names, and its certificates.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use crate::document::{Document, Node, Span};
use crate::tls;
use crate::values::{MIB, Size, expand_variables};

const MAX_TEXT: Size = Size(16 * MIB);
const MAX_INCLUDED: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Files {
    pub main: String,
    pub includes: Vec<Include>,
    /// The files that a `tls` names, each with a digest of its content.
    pub tls: Vec<(PathBuf, Option<u64>)>,
}

/// One pattern of `include`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Include {
    pub(super) span: Span,
    pattern: String,
    /// The path and text of each file, or why they cannot all be read.
    pub files: Result<Vec<(PathBuf, String)>, String>,
    /// Set if the pattern's folder does not exist.
    pub(super) missing_folder: Option<PathBuf>,
}

impl Files {
    /// Reads what `main`, which is the text at `path`, includes. `earlier` saves parsing it again.
    pub fn including(path: Option<&Path>, main: String, earlier: Option<&Self>) -> Self {
        let patterns = match earlier.filter(|earlier| earlier.main == main) {
            Some(same) => {
                same.includes.iter().map(|it| (it.span.clone(), it.pattern.clone())).collect()
            }
            None => patterns_in(&main),
        };
        let seen = HashSet::from_iter(path.and_then(|path| path.canonicalize().ok()));
        let folder = folder_of(path);
        let mut reader = Reader { folder, seen, size: main.len() };
        let includes = patterns.into_iter().map(|(span, pattern)| reader.include(span, pattern));
        let mut files = Self { includes: includes.collect(), main, tls: Vec::new() };
        let paths =
            match earlier.filter(|it| (&it.main, &it.includes) == (&files.main, &files.includes)) {
                Some(same) => same.tls.iter().map(|(path, _)| path.clone()).collect(),
                None => files.tls_paths(folder),
            };
        files.tls.extend(paths.into_iter().map(|path| (path.clone(), tls::digest_of_file(&path))));
        files
    }

    /// They are taken from the text, so that those of a config with errors are watched too.
    fn tls_paths(&self, folder: &Path) -> BTreeSet<PathBuf> {
        let mut paths = BTreeSet::new();
        let texts = self.included().map(|(_, text)| text).chain([&self.main]);
        for text in texts.filter(|text| text.to_ascii_lowercase().contains("tls")) {
            let Ok(document) = Document::parse(without_bom(text), 0) else { continue };
            visit_tls_paths(document.root(), false, &mut |path| {
                paths.extend(expand_variables(path).map(|path| folder.join(path)))
            });
        }
        paths
    }

    pub fn included(&self) -> impl Iterator<Item = &(PathBuf, String)> {
        self.includes.iter().flat_map(|include| include.files.iter().flatten())
    }
}

/// What the paths in the config at `path` are relative to.
pub(super) fn folder_of(path: Option<&Path>) -> &Path {
    path.and_then(Path::parent).unwrap_or(Path::new(""))
}

fn visit_tls_paths(node: Node, is_in_tls: bool, visit: &mut impl FnMut(&str)) {
    for table in node.items().into_iter().filter(|item| item.is_table()) {
        let is_handler = table
            .get("type")
            .and_then(Node::as_str)
            .is_some_and(|it| it.eq_ignore_ascii_case("tls"));
        let is_in_tls = is_in_tls || is_handler;
        for (key, value) in table.entries() {
            match value.as_str() {
                Some(path) if is_in_tls && tls::FILE_KEYS.contains(&key) => visit(path),
                _ => visit_tls_paths(value, key == "tls" || (is_in_tls && key == "certs"), visit),
            }
        }
    }
}

fn patterns_in(text: &str) -> Vec<(Span, String)> {
    // Most configs have none, and a large one takes long to parse.
    if !text.contains("include") {
        return Vec::new();
    }
    let document = Document::parse_lenient(without_bom(text));
    let items = document.root().get("include").map(|node| node.items()).unwrap_or_default();
    items.into_iter().filter_map(|item| Some((item.span(), item.as_str()?.into()))).collect()
}

struct Reader<'a> {
    folder: &'a Path,
    /// A file that two patterns match is read once, and the config does not include itself.
    seen: HashSet<PathBuf>,
    size: usize,
}

impl Reader<'_> {
    fn include(&mut self, span: Span, pattern: String) -> Include {
        let expanded = expand_variables(&pattern);
        let folder =
            expanded.as_ref().ok().and_then(|it| Some(self.folder.join(Path::new(it).parent()?)));
        let is_missing = |folder: &PathBuf| {
            !has_wildcard(&folder.to_string_lossy()) && !folder.join(".").exists()
        };
        let files = expanded.and_then(|pattern| self.read_all(self.find(&pattern)?));
        Include { span, pattern, files, missing_folder: folder.filter(is_missing) }
    }

    fn find(&self, pattern: &str) -> Result<Vec<PathBuf>, String> {
        if !has_wildcard(pattern) {
            return Ok(vec![self.folder.join(pattern)]);
        } else if pattern.contains("**") {
            return Err("`**` is not supported; name each level, as in \"conf.d/*/*.toml\"".into());
        }
        let whole = Path::new(&Pattern::escape(&self.folder.to_string_lossy())).join(pattern);
        // Editors and Kubernetes keep their own files under names that start with a dot.
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let found = glob::glob_with(&whole.to_string_lossy(), options)
            .map_err(|error| format!("bad pattern: {}", error.msg))?;
        let found = found
            .filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()))
            .take(MAX_INCLUDED + 1);
        found
            .map(|path| {
                path.map_err(|error| {
                    format!("cannot read {}: {}", error.path().display(), error.error())
                })
            })
            .collect()
    }

    fn read_all(&mut self, paths: Vec<PathBuf>) -> Result<Vec<(PathBuf, String)>, String> {
        let mut files = Vec::new();
        for path in paths {
            let unreadable = |why: String| format!("cannot read {}: {why}", path.display());
            if self.seen.insert(path.canonicalize().map_err(|error| unreadable(error.to_string()))?)
            {
                let text = read_regular_file(&path).map_err(unreadable)?;
                self.size += text.len();
                if self.size > MAX_TEXT.0 || self.seen.len() > MAX_INCLUDED + 1 {
                    return Err(format!(
                        "a config is at most {MAX_TEXT}, and includes at most {MAX_INCLUDED} files"
                    ));
                }
                files.push((path, text));
            }
        }
        Ok(files)
    }
}

fn has_wildcard(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

/// For a caller that must not block, as opening a pipe would.
pub fn read_regular_file(path: &Path) -> Result<String, String> {
    match fs::metadata(path).map_err(|error| error.to_string())?.is_file() {
        true => read_text(path),
        false => Err("it is not a regular file".into()),
    }
}

pub(super) fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT.0 as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() > MAX_TEXT.0 {
        return Err(format!("a config is at most {MAX_TEXT}"));
    }
    // ASCII saved as UTF-16 is valid UTF-8, and only its NULs reveal it.
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = valid.split('\0').next().unwrap_or_default();
    if text.len() < bytes.len() {
        return Err(format!(
            "line {} is not UTF-8 text; save the file as UTF-8, not as UTF-16 or Windows-1252",
            text.split('\n').count()
        ));
    }
    Ok(text.into())
}

/// The parser would skip it too, but the columns of the first line would be off by one.
pub(super) fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}
