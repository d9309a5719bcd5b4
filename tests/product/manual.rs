//! Every config, command and link in the README and under docs/.

use crate::*;
use clap::{CommandFactory, Parser};
use maglev_lb::{cli::Cli, config::Config};
use maglev_testkit::{Backend, Balancer, Host, free_address, stdout_of};
use std::{fs, process::Command};
use tempfile::TempDir;

fn files_in(folder: &str, extension: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(ours(folder)).expect(folder).map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|found| found == extension)).collect()
}

fn pages() -> Vec<(PathBuf, String)> {
    let paths = files_in("docs", "md").into_iter().chain([ours("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// The code blocks in one language, from all pages.
pub fn blocks(language: &str) -> Vec<String> {
    let (pages, opening) = (pages(), format!("{language}\n"));
    let fenced = pages.iter().flat_map(|(_, text)| text.split("```").skip(1).step_by(2));
    let blocks: Vec<_> = fenced.filter_map(|b| b.strip_prefix(&opening).map(Into::into)).collect();
    assert!(!blocks.is_empty(), "no {language} in the manual");
    blocks
}

/// What lies outside code blocks.
fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

/// The lines of the shell blocks.
fn lines() -> Vec<String> {
    blocks("sh").concat().replace("\\\n", "").lines().map(Into::into).collect()
}

/// The words after `maglev` in each command of a line.
fn invocations(line: &str) -> Vec<Vec<String>> {
    let line = line.replace("cargo run --release -- ", "maglev ");
    let words = shlex::split(&line).expect(&line);
    let commands = words.split(|word| ["|", "&&", "&", ">", "<"].contains(&word.as_str()));
    let arguments = |command: &[String]| {
        let mut words = command.iter().skip_while(|word| *word == "sudo" || word.contains('='));
        (words.next()? == "maglev").then(|| words.cloned().collect())
    };
    commands.filter_map(arguments).collect()
}

#[test]
fn every_config_is_valid() {
    for config in blocks("toml") {
        Config::parse(&config).expect(&config);
    }
    for folder in ["deploy/examples", "deploy/systemd", "deploy/docker/maglev"] {
        files_in(folder, "toml").iter().for_each(|file| drop(Config::load(file).unwrap()));
    }
}

#[test]
fn every_command_parses_and_names_files_that_exist() {
    let mut parsed = 0;
    for line in lines() {
        for arguments in invocations(&line) {
            let outcome = Cli::try_parse_from([vec!["maglev".into()], arguments].concat());
            outcome.unwrap_or_else(|error| panic!("{line}\n{error}"));
            parsed += 1;
        }
        let words: Vec<_> = line.split(' ').collect();
        for path in words.iter().filter(|w| w.starts_with("deploy/") || w.starts_with("scripts/")) {
            assert!(ours(path).exists(), "{line}");
        }
        for [.., name] in words.array_windows::<3>().filter(|w| w[..2] == ["maglev-bench", "--"]) {
            let variant = format!("benchmark::{}", name.replace('-', ""));
            assert!(read("bench/src/main.rs").to_lowercase().contains(&variant), "{line}");
        }
    }
    assert!(parsed > 20);
}

/// These have placeholders, so only their subcommands and options can be judged.
#[test]
fn every_command_in_a_sentence_exists_with_its_options() {
    let mut cli = Cli::command();
    cli.build();
    for (page, text) in pages() {
        for span in prose(&text).split('`').skip(1).step_by(2) {
            let Some(rest) = span.strip_prefix("maglev ") else { continue };
            let mut command = &cli;
            for word in rest.split_whitespace().map(|word| word.trim_matches(['[', ']'])) {
                let is_word = |option: &clap::Arg| {
                    option.get_long().is_some_and(|long| word == format!("--{long}"))
                        || option.get_short().is_some_and(|short| word == format!("-{short}"))
                };
                if word.starts_with('-') {
                    assert!(command.get_arguments().any(is_word), "{page:?}: {span}");
                } else if command.has_subcommands() && word.starts_with(char::is_lowercase) {
                    command = command.find_subcommand(word).expect(span);
                }
            }
        }
    }
}

/// The rest need a host of their own, or have tests of their own that run them.
#[test]
fn commands_for_a_running_balancer_and_lookups_succeed_as_written() {
    let backends = ["web-1", "web-2"].map(Backend::local);
    let config = service("web", free_address(), &backends.each_ref().map(Backend::toml), "");
    let balancer = Balancer::start(MAGLEV, &config);
    let mut ran = 0;
    for line in lines() {
        let socket = match invocations(&line).first().map(|words| words[0].as_str()) {
            Some("lookup") => "",
            Some("status" | "explain" | "plan" | "reload" | "backend") => "--socket control.sock",
            _ => continue,
        };
        let line = line.trim_start_matches("sudo ");
        let script = format!("maglev() {{ '{MAGLEV}' \"$@\" {socket}; }}; {line}");
        stdout_of(Command::new("sh").args(["-ec", &script]).current_dir(balancer.folder()));
        ran += 1;
    }
    assert!(ran > 10);
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
        heading.trim().to_lowercase().replace(' ', "-").chars().filter(kept).collect::<String>()
    };
    let mut broken = Vec::new();
    for (page, text) in pages() {
        let text = prose(&text);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let text = fs::read_to_string(&target).unwrap_or_default();
            let mut headings =
                text.lines().filter_map(|line| Some(line.strip_prefix('#')?.trim_matches('#')));
            if !target.exists() || !(section.is_empty() || headings.any(|h| anchor(h) == section)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
#[ignore = "needs root, haproxy, keepalived, nginx and its stream module"]
fn other_balancers_accept_the_configs_that_we_quote() {
    let (host, folder) = (Host::namespace(), TempDir::new().unwrap());
    let file = folder.path().join("quoted.conf");
    let nginx =
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so; pid quoted.pid; events {}\n";
    for (program, options, preamble) in [
        ("haproxy", &["-c", "-f"][..], ""),
        ("keepalived", &["-t", "-f"], ""),
        ("nginx", &["-t", "-e", "stderr", "-p", ".", "-c"], nginx),
    ] {
        // The VRRP recipe has its own tests, which run it. `keepalived -t` in version 2.2.7 ends
        // itself with SIGTERM when the script user is not root.
        for config in blocks(program).iter().filter(|config| !config.contains("vrrp_instance")) {
            fs::write(&file, format!("{preamble}{config}")).unwrap();
            stdout_of(host.command(program).args(options).arg(&file).current_dir(&folder));
        }
    }
}

#[test]
fn the_compose_files_fit_together() {
    let file = |name: &str| read(&format!("deploy/docker/{name}"));
    let compose = file("compose.yml");
    let mounts = compose.split([' ', '"', '\n']).filter_map(|word| word.strip_suffix(":ro"));
    for (source, _) in mounts.map(|mount| mount.split_once(':').unwrap()) {
        assert!(ours("deploy/docker").join(source).exists(), "{source}");
    }
    for (name, host, port) in [
        ("maglev/maglev.toml", "web", 8000),
        ("prometheus.yml", "maglev", 9900),
        ("grafana-source.yml", "prometheus", 9090),
    ] {
        assert!(file(name).contains(&format!("{host}:{port}")), "{name}");
        assert!(
            compose.contains(&format!("\n  {host}:\n")) && compose.contains(&format!(":{port}\""))
        );
    }
    assert!(file("Dockerfile").contains(concat!("FROM rust:", env!("CARGO_PKG_RUST_VERSION"))));
}
