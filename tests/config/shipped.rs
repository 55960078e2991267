//! Every config that the project ships or shows is valid, and so are those of earlier releases.

use std::fs;
use std::path::{Path, PathBuf};

use pipewright::handlers::KINDS;

use crate::{Outcome, check, pipewright, run};

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn files_under(path: &Path, extension: &str) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => {
            entries.flat_map(|entry| files_under(&entry.unwrap().path(), extension)).collect()
        }
        Err(_) => Vec::from_iter(
            Some(path.into()).filter(|_| path.extension() == Some(extension.as_ref())),
        ),
    }
}

fn toml_blocks(markdown: &str) -> Vec<String> {
    let blocks = markdown.split("```toml\n").skip(1);
    blocks.map(|block| block.split("```").next().unwrap().to_owned()).collect()
}

/// The path and text of each TOML file under `directory`.
fn config_files(directory: &str) -> Vec<(PathBuf, String)> {
    let paths = files_under(&in_project(directory), "toml").into_iter();
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// The config files and the manual's examples, each with the file that it is from.
pub fn shipped_configs() -> Vec<(PathBuf, String)> {
    let mut configs = config_files("config");
    let top = fs::read_dir(in_project("")).unwrap().map(|entry| entry.unwrap().path());
    let pages = top.filter(|path| path.ends_with("README.md") || path.ends_with("docs"));
    for page in pages.flat_map(|path| files_under(&path, "md")) {
        let blocks = toml_blocks(&fs::read_to_string(&page).unwrap());
        configs.extend(blocks.into_iter().map(|block| (page.clone(), block)));
    }
    configs.sort();
    configs
}

/// Runs `check` beside a certificate and its key, under each name of a `.pem` or `.key` file in `config`.
/// `None` if there are such names, and this build has no TLS.
fn check_with_certificates(config: &str) -> Option<Outcome> {
    let directory = tempfile::tempdir().unwrap();
    let own = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let files = Vec::from_iter(
        config.split(['"', '/']).filter(|word| word.ends_with(".pem") || word.ends_with(".key")),
    );
    for file in files.iter().chain([&"roots"]) {
        fs::write(directory.path().join(file), own.cert.pem() + &own.signing_key.serialize_pem())
            .unwrap();
    }
    fs::write(directory.path().join("test.toml"), config).unwrap();
    let mut command = pipewright(&["check", "-c", "test.toml"]);
    command.current_dir(&directory).env("SSL_CERT_FILE", "roots").env("CREDENTIALS_DIRECTORY", ".");
    (cfg!(feature = "tls") || files.is_empty()).then(|| run(&mut command))
}

#[track_caller]
fn assert_all_pass_check(configs: Vec<(PathBuf, String)>) {
    for (path, config) in configs {
        let is_page = path.extension() == Some("md".as_ref());
        let outcome = if is_page { check_with_certificates(&config) } else { Some(check(&config)) };
        let Some(outcome) = outcome else { continue };
        assert_eq!(outcome.code, 0, "in {}:\n{config}\n{}", path.display(), outcome.stderr);
    }
}

#[test]
fn every_config_file_and_every_toml_block_passes_check() {
    let configs = shipped_configs();
    assert!(configs.len() > KINDS.len());
    assert_all_pass_check(configs);
}

#[test]
fn the_frozen_configs_of_format_1_pass_check() {
    let configs = config_files("tests/compatibility/format-1/configs");
    assert_eq!(configs.len(), 54);
    assert_all_pass_check(configs);
}

#[test]
fn every_handler_has_a_valid_example_of_itself() {
    for kind in KINDS {
        let help = run(&mut pipewright(&["handlers", kind.name])).stdout;
        let (_, example) = help.split_once("\nExample\n").unwrap();
        let Some(Outcome { code, stdout, stderr }) = check_with_certificates(example) else {
            continue;
        };
        assert_eq!((code, &*stderr), (0, ""), "{example}");
        assert!(stdout.contains(&format!("─ {}", kind.name)), "{example}");
    }
}

#[test]
fn the_handler_reference_is_up_to_date() {
    let written = fs::read_to_string(in_project("docs/handlers.md")).unwrap();
    let generated = run(&mut pipewright(&["reference"])).stdout;
    assert!(written == generated, "run: cargo run -q -- reference > docs/handlers.md");
}

#[test]
fn the_configuration_page_names_every_key() {
    let page = fs::read_to_string(in_project("docs/configuration.md")).unwrap();
    let schema = pipewright::config::schema();
    let tables = schema["$defs"].as_object().unwrap().values();
    for key in
        tables.filter_map(|table| table["properties"].as_object()).flat_map(|keys| keys.keys())
    {
        assert!(page.contains(&format!("`{key}`")), "{key}");
    }
}
