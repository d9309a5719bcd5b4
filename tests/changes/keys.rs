//! Holds the walk's table to the config reader, with no need for root.

use crate::{
    config::Config,
    table::{ALL, changes},
};
use maglev_lb::config::Config as Checked;
use std::collections::BTreeSet;

/// The keys that the reader lists when `edited` has an unknown key. `path` is put before each.
fn keys_listed(edited: &Config, path: &str) -> Vec<String> {
    let error = Checked::parse(&edited.file()).expect_err("the key is unknown").to_string();
    let (_, keys) = error.split_once("the keys here are ").expect(&error);
    keys.split(", ").map(|key| format!("{path}{key}")).collect()
}

/// A new section shows as a new key of the section around it.
#[test]
fn the_walk_changes_every_key_that_the_reader_knows() {
    let (mut known, mut walked) = (BTreeSet::new(), BTreeSet::new());
    for &mode in ALL {
        let mut list = |table: &str, path: &str| {
            known.extend(keys_listed(&Config::new(mode).with(&format!("{table}zzzzzz = 1")), path));
        };
        for section in ["", "admin.", "proxy.", "packet.", "fleet.", "dns."] {
            list(section, section);
        }
        for service in ["tcp", "udp"] {
            list(&format!("{service}."), "service.");
            list(&format!("{service}.health."), "service.health.");
            list(&format!("{service}.backends.0."), "service.backends.");
        }
        for (before, after) in changes(mode).iter().map(|change| change.configs(mode)) {
            walked.extend(before.changed_keys(&after));
        }
    }
    let missing: Vec<_> = known.difference(&walked).collect();
    assert!(missing.is_empty(), "give these keys a row in tests/changes/table.rs: {missing:?}");
    let unlisted: Vec<_> = walked.difference(&known).collect();
    assert!(unlisted.is_empty(), "have this test list the section of these keys: {unlisted:?}");
}

/// Otherwise the walk would take a mistake in a row for a refused change.
#[test]
fn every_change_is_between_two_valid_configs() {
    for &mode in ALL {
        for change in changes(mode) {
            let (before, after) = change.configs(mode);
            assert_ne!(before, after, "{mode}/{}", change.name);
            for config in [before, after] {
                // Only the walk has a certificate.
                let file = config.file().replace("ca = \"{files}/cert.pem\"", "");
                let checked = Checked::parse(&file);
                checked.unwrap_or_else(|error| panic!("{mode}/{}: {error}", change.name));
            }
        }
    }
}
