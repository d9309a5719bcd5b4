use super::*;
use proptest::prelude::*;
use std::{path::Path, time::Duration};

/// A file with one service, whose fourth and later lines are `rest`.
fn file(listen: &str, rest: &str) -> String {
    let backends = if rest.contains("backends") { "" } else { "backends = [\"10.0.0.1:443\"]" };
    let (keys, health) = rest.split_at(rest.find("[service.health]").unwrap_or(rest.len()));
    format!("[[service]]\nname = \"web\"\nlisten = \"{listen}\"\n{keys}\n{backends}\n{health}")
}

fn web(rest: &str) -> String {
    file("10.9.0.1:443", rest)
}

#[track_caller]
fn service(text: &str) -> Arc<ServiceConfig> {
    Config::parse(text).unwrap().services.remove(0)
}

#[track_caller]
fn refusal(text: &str) -> String {
    Config::parse(text).expect_err(text).to_string()
}

#[track_caller]
fn assert_refusals(wrap: impl Fn(&str) -> String, cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let error = refusal(&wrap(text));
        assert!(error.contains(expected), "{text}\ngave: {error}\nwanted: {expected}");
    }
}

#[test]
fn stating_every_default_changes_nothing_in_any_mode() {
    for forward in ["proxy", "nat", "l2", "ipip", "gre", "gue"] {
        let stated = web(&format!(
            r#"forward = "{forward}"
            allow = "everyone"
            protocol = "tcp"
            algorithm = "maglev"
            hash_on = "5-tuple"
            table_size = 65537
            points = 160
            idle_timeout = "1h"
            tracking = true
            second_chance = false
            [service.health]
            kind = "tcp"
            interval = "2s"
            rise = 2
            fall = 3"#
        ));
        let allow = if forward == "nat" { "allow = 'Everyone'" } else { "" };
        assert_eq!(service(&stated), service(&web(&format!("forward = '{forward}'\n{allow}"))));
    }
}

#[test]
fn udp_has_a_short_idle_timeout_and_no_check() {
    let udp = service(&web("protocol = \"udp\""));
    assert_eq!((udp.idle_timeout, &udp.pool.health), (Duration::from_secs(60), &None));
}

#[test]
fn a_file_as_people_save_and_type_it_reads_like_a_clean_one() {
    let clean = web("algorithm = \"ring\"\nidle_timeout = \"5m\"\nbackends = [\"db.test:1\"]");
    let typed = web("Algorithm = \"Ring\"\nidle_timeout = \"5M\"\nbackends = \" DB.test:1 \"");
    let saved = format!("\u{feff}\n\n{typed}").replace('\n', "\r\n");
    assert_eq!(Config::parse(&saved).unwrap(), Config::parse(&clean).unwrap());
    assert_eq!(&*service(&clean.replace("web", "cafe\u{301}")).name, "caf\u{e9}");
}

#[test]
fn a_refusal_names_the_line_the_column_and_the_fix() {
    assert_eq!(
        refusal(&web("table_size = 1000")),
        "config:4:14: table_size: table size 1000 is not prime: use 1009"
    );
    assert_eq!(
        refusal(&web("  algoritm = \"ring\"")),
        "config:4:3: unknown key \"algoritm\" in service: did you mean `algorithm`?"
    );
    assert_eq!(
        refusal(&web("backends = [\n  \"10.0.0.1:1\",\n  \"10.0.0.1:1\"]")),
        "config:6:3: backends: 10.0.0.1:1 is listed twice: give it a weight"
    );
    assert!(refusal(&web("points = [")).starts_with("config:5:"));
}

#[test]
fn a_rule_that_validation_finds_broken_is_shown_at_its_key() {
    let table = "backends = ['10.0.0.1:443',\n  { address = '10.0.0.2:80', max_connections = 1 }]";
    for (keys, expected) in [
        ("forward = 'l2'\nalgorithm = 'nginx'", "config:5:13: algorithm: only the proxy"),
        ("forward = 'l2'\nretries = 1", "config:5:11: retries: only the proxy"),
        (&format!("forward = 'l2'\n{table}"), "config:6:48: max_connections: only the proxy"),
        ("backends = [{ address = 'a' }]", "config:4:25: address: \"a\" has no port"),
        ("[service.health]\nkind = 'udp'", "config:7:8: kind: a UDP check needs"),
    ] {
        assert!(refusal(&web(keys)).starts_with(expected), "{}", refusal(&web(keys)));
    }
}

/// A service made by a program, with no TOML.
fn built() -> ServiceConfig {
    let backend = |at: &str| BackendConfig::new(BackendTarget::Address(at.parse().unwrap()));
    let pool = Pool {
        backends: vec![backend("10.0.0.2:443"), backend("10.0.0.1:443")],
        health: Some(Health::new(Check::CONNECT).into()),
        ..Pool::default()
    };
    let listener = Listener { protocol: Protocol::Tcp, address: ([10, 9, 0, 1], 443).into() };
    let nat = NatOptions { source: NatSource::Client, replies: None, announce_address: false };
    ServiceConfig::new("web".into(), listener, pool, Forwarding::Nat(nat))
}

#[test]
fn a_service_built_without_toml_equals_the_one_from_a_file() {
    let mut services = ValidServices::default();
    services.add(built()).unwrap();
    assert_eq!(services.add(built()).unwrap_err().path, KeyPath::Key("name"));
    let keys = "forward = 'nat'\nallow = 'everyone'\npreserve_client = true\n\
                backends = ['10.0.0.1:443', '10.0.0.2:443']";
    assert_eq!(services.finish(), [service(&web(keys))]);
}

#[test]
fn a_service_built_without_toml_must_pass_the_same_rules() {
    let error = |change: &dyn Fn(&mut ServiceConfig)| {
        let mut service = built();
        change(&mut service);
        ValidServices::default().add(service).unwrap_err().to_string()
    };
    let never_up = Arc::new(Health { rise: 0, ..Health::new(Check::CONNECT) });
    let path = BackendTarget::Source(EndpointSource::Dns("../x".into()), 80);
    for (error, expected) in [
        (error(&|s| s.name = "".into()), "name: a name has 1 to 255 bytes"),
        (error(&|s| s.idle_timeout = Duration::ZERO), "idle_timeout: must be from 1s to 1day"),
        (error(&|s| s.listener.address.set_port(0)), "health.port: a service on every port"),
        (error(&|s| s.pool.algorithm = PoolAlgorithm::Nginx), "algorithm: only the proxy"),
        (error(&|s| s.pool.health = Some(never_up.clone())), "health.rise: must be from 1"),
        (error(&|s| s.pool.backends.clear()), "backends: a service needs at least one"),
        (error(&|s| s.pool.backends[1].weight = u32::MAX), "backends[1].weight: must be from 0"),
        (error(&|s| s.pool.backends[0].target = path.clone()), "backends[0].address: \"../x\""),
    ] {
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn mistakes_are_refused() {
    assert_refusals(
        web,
        &[
            ("forward = \"dsr\"", "not one of proxy, nat, l2, ipip, gre, gue"),
            ("fail_open = \"yes\"", "expected true or false"),
            ("idle_timeout = 30", "with its unit"),
            ("idle_timeout = \"25h\"", "must be from 1s to 1day"),
            ("retries = 1\nRetries = 2", "given twice"),
            ("table_size = 99999999999999999999", "table_size"),
            ("allow = '10.0.0.0/8'\ndeny = ['10.0.0.0/8']", "is in `allow` too"),
            ("deny = 'everyone'", "is not a network"),
            ("allow = []", "the list is empty"),
            ("allow = [\"10.0.0.1/8\"]", "write \"10.0.0.0/8\""),
            ("allow = ['everyone', '10.0.0.0/8']", "alone, or only networks"),
            ("forward = 'nat'", "before this host's firewall sees them"),
            ("forward = 'nat'\nalow = 'everyone'", "did you mean `allow`?"),
            ("load_bound = nan", "must be from 1"),
            ("send_proxy = true", "not one of v1, v2"),
            ("accept_proxy = true", "not a network, such as"),
            ("health = false", "kind = \"none\""),
            ("[health]", "write [service.health]"),
            ("maxconn = 5\nbalance = 1", "did you mean `max_connections`?"),
            ("backends = \"10.0.0.1:1\"\n[admin]\nhttp = \"0.0.0.0:443\"", "the admin address is"),
            ("backends = [10.0.0.1:80]", "an address needs quotes"),
            ("backends = [\"http://10.0.0.1:80\"]", "neither an IP address nor a DNS name"),
            ("backends = [{ name = 7, address = \"10.0.0.1:1\" }]", "expected text in quotes"),
            ("backends = []", "at least one backend"),
            ("backends = [\"10.0.0.1\"]", "has no port"),
            ("backends = [\"2001:db8::1:443\"]", "has no port"),
            ("backends = [\"10.0.0.256:1\"]", "neither an IP address nor a DNS name"),
            ("backends = [\"010.0.0.1:1\"]", "neither an IP address nor a DNS name"),
            ("backends = [\"10.0.0.1:0\"]", "a port from 1 to 65535"),
            ("backends = [\"10.0.0.1:1, 10.0.0.2:1\"]", "backends:"),
            ("backends = [\"0.0.0.0:1\"]", "not one host's address"),
            ("backends = [\"10.9.0.1:443\"]", "flows would loop"),
            ("backends = [\"10.0.0.1:1\", \"[::ffff:10.0.0.1]:1\"]", "listed twice"),
            ("backends = [{ address = \"10.0.0.1:1\", weight = -1 }]", "from 0 to 1000000"),
            ("backends = [{ adress = \"10.0.0.1:1\" }]", "did you mean `address`?"),
            ("backends = [{ address = \"db:1\", name = \"a\" }]", "remove `name`"),
            (
                "backends = [{ address = \"10.0.0.1:1\", name = \"10.0.0.2:1\" }, \"10.0.0.2:1\"]",
                "another backend is named",
            ),
            (
                "table_size = 2\nbackends = [\"10.0.0.1:1\", \"10.0.0.2:1\", \"10.0.0.3:1\"]",
                "too small for 3 backends: use 307",
            ),
            ("[service.health]\nkind = \"udp\"", "needs `send`"),
            ("[service.health]\nsend_hex = \"0g\"", "send_hex"),
            ("[service.health]\nsend = \"a\"\nsend_hex = \"00\"", "not both"),
            ("[service.health]\njitter = \"3s\"", "must be from 0s to 2s"),
            ("[service.health]\nkind = \"http\"\npath = \"/a\\r\\nb: c\"", "not a URL's path"),
            ("[service.health]\nkind = \"http\"\nhost = \"a\\r\\nb\"", "not a host's name"),
            ("[service.health]\nkind = \"http\"\nstatus = \"299-200\"", "not a code or a range"),
            ("[service.health]\nkind = \"https\"\nca = \"/dev/null\"", "not a file"),
        ],
    );
    assert!(refusal("").contains("service: missing"));
    assert!(refusal(&file("10.9.0.1", "")).contains("is not IP:PORT"));
    assert!(refusal(&(web("") + "[packet]\nflows = 1023")).contains("from 1024 to 256000000"));
}

#[test]
fn an_option_that_cannot_be_honoured_is_refused() {
    let proxy_only = [
        "connect_timeout = \"1s\"",
        "retries = 1",
        "send_proxy = \"v2\"",
        "accept_proxy = [\"10.0.0.0/8\"]",
        "slow_start = \"1s\"",
        "load_bound = 1.25",
        "max_connections = 5",
        "keepalive = \"1s\"",
        "algorithm = \"nginx\"",
        "algorithm = \"least-connections\"",
        "backends = [{ address = \"10.0.0.1:443\", max_connections = 1 }]",
    ];
    for key in proxy_only {
        service(&web(key));
        for forward in ["nat", "l2", "ipip", "gre", "gue"] {
            let error = refusal(&web(&format!("forward = \"{forward}\"\n{key}")));
            assert!(error.contains("only the proxy can honour this"), "{error}");
        }
    }
    assert_refusals(
        web,
        &[
            ("tracking = false", "always track"),
            ("forward = \"nat\"\ntracking = false", "always track"),
            ("forward = \"gre\"\nsecond_chance = true", "needs forward = \"gue\""),
            ("forward = \"ipip\"\npreserve_client = true", "needs forward = \"nat\""),
            ("forward = \"l2\"\nsource_addresses = [\"10.0.0.9\"]", "needs forward"),
            ("forward = \"nat\"\nsource_addresses = [\"fd00::1\"]", "service's family"),
            ("forward = \"l2\"\ntracking = false\ndrain_timeout = \"1s\"", "cannot be ended"),
            ("forward = \"l2\"\nbackends = [\"10.0.0.1:80\"]", "cannot change the port"),
            ("forward = \"l2\"\nbackends = [\"fd00::1\"]", "address family"),
            ("forward = \"nat\"\nbackends = [\"[fd00::1]:1\"]", "address family"),
            ("forward = \"nat\"\n[service.health]\neject_after = 1", "proxied TCP service"),
            ("announce_address = true", "only the packet path"),
            ("points = 10", "needs algorithm = \"ring\""),
            ("algorithm = \"nginx\"\nhash_on = \"5-tuple\"", "address alone"),
            ("replies = 1", "needs protocol = \"udp\""),
            ("protocol = \"udp\"\nsend_proxy = \"v1\"", "needs protocol = \"tcp\""),
            ("protocol = \"udp\"\n[service.health]\nport = 1", "no check until `kind`"),
            ("[service.health]\npath = \"/\"", "needs kind = \"http\""),
            ("[service.health]\nkind = \"http\"\nverify = false", "needs kind = \"https\""),
        ],
    );
    assert!(refusal(&file("0.0.0.0:443", "forward = \"nat\"")).contains("not a wildcard"));
    assert!(refusal(&file("10.9.0.1:*", "")).contains("port"));
}

#[test]
fn a_backend_has_one_identity_in_every_mode() {
    let direct = service(&web("forward = \"gue\"\nbackends = [\"10.0.0.1\", \"fd00::1\"]"));
    let proxied = service(&web("backends = [\"[fd00::1]:443\", \"10.0.0.1:443\"]"));
    assert_eq!(direct.pool.backends, proxied.pool.backends);
}

#[test]
fn a_service_on_every_port_needs_a_port_to_check() {
    let keys = "forward = \"nat\"\nallow = \"everyone\"\nbackends = [\"fd00::2\"]";
    assert!(refusal(&file("[fd00::1]:*", keys)).contains("needs one to check"));
    let all = service(&file("[fd00::1]:*", &format!("{keys}\n[service.health]\nport = 80")));
    assert_eq!(
        (all.listener.to_string().as_str(), &*all.pool.backends[0].name),
        ("[fd00::1]:*", "fd00::2")
    );
}

#[test]
fn services_cannot_share_a_name_or_traffic() {
    let two = |first: &str, second: &str, rest: &str| {
        file(first, "") + &file(second, rest).replace("web", "other")
    };
    assert!(refusal(&(web("") + &file("10.9.0.2:1", ""))).contains("another service is named"));
    for (a, b) in
        [("10.9.0.1:1", "10.9.0.1:1"), ("0.0.0.0:1", "10.9.0.1:1"), ("0.0.0.0:1", "[::]:1")]
    {
        assert!(refusal(&two(a, b, "")).contains("already takes this traffic"));
    }
    Config::parse(&two("10.9.0.1:1", "10.9.0.1:1", "protocol = \"udp\"")).unwrap();
    Config::parse(&two("0.0.0.0:1", "[fd00::1]:1", "")).unwrap();
}

#[test]
fn each_limit_is_enforced() {
    let services = |count: usize, rest: &str| -> String {
        let one = |n| file(&format!("10.9.0.1:{n}"), rest).replace("web", &format!("s{n}"));
        (1..=count).map(one).collect()
    };
    assert!(refusal(&services(limits::SERVICES + 1, "")).contains("limit of 4096 services"));
    assert!(refusal(&services(100, "table_size = 5000011")).contains("table slots"));
    let pool: Vec<_> = (0..=limits::BACKENDS_PER_SERVICE).map(|n| format!("h{n}:1")).collect();
    assert!(refusal(&web(&format!("backends = {pool:?}"))).contains("limit of 16384 backends"));
    let heavy = "algorithm = \"ring\"\nbackends = [{ address = \"a:1\", weight = 1000000 }]";
    assert!(refusal(&web(heavy)).contains("use smaller weights"));
    let endless = Config::load(Path::new("/dev/zero")).unwrap_err();
    assert!(endless.to_string().contains("limit of 16 MiB"));
}

#[test]
fn relative_paths_start_at_the_files_folder() {
    let text = web("") + "[admin]\nsocket = \"run/c.sock\"\nhttp = false";
    let admin = ConfigText { path: Some("/etc/m/a.toml".into()), text }.check().unwrap().admin;
    assert_eq!((admin.socket, admin.http), ("/etc/m/run/c.sock".into(), None));
    assert_ne!(admin.state_dir, Config::default().admin.state_dir);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_is_read_or_refused_with_its_place(at in 0..160usize, cut in 0..9usize, junk in ".{0,3}") {
        let mut text = web("backends = [\"[fd00::1]:1\", { address = \"a:1\", weight = 2 }]\n[service.health]\nkind = \"http\"\nstatus = \"200-299\"");
        text.replace_range(at.min(text.len())..(at + cut).min(text.len()), &junk);
        if let Err(error) = Config::parse(&text) {
            let error: ConfigError = error.downcast().unwrap();
            prop_assert!(error.line <= text.split('\n').count());
        }
    }
}
