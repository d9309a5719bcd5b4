//! The dashboard, and the report that it polls.

use crate::{browser::Browser, *};
use maglev_testkit::{Backend, Balancer, Host, Load, LoadShape, free_address, wait_until};
use serde_json::{Value, from_value};

#[test]
fn the_strip_shows_the_slots_that_the_last_change_moved() {
    let balancer = Balancer::start(MAGLEV, &service("web", free_address(), &pool(3), UNCHECKED));
    let get = |path| Host::local().get(balancer.http(), path).unwrap();
    let strip = || serde_json::from_str::<Value>(&get("/v1/overview").1).unwrap()["strip"].take();
    let first = strip();
    assert!(first["shift"].is_null());

    // The second changes the service, but moves nothing.
    balancer.ask(&["backend", "drain", "web", "b1"]);
    balancer.reload(&service("web", free_address(), &pool(3), UNCHECKED));
    let strip = strip();
    assert_eq!(strip["shift"]["before"], first["owners"]);
    let [before, now] = [&first, &strip].map(|strip| strip["owners"].as_array().unwrap());
    assert_eq!(now.len(), 128);
    assert!(before.iter().zip(now).all(|(before, now)| (before == "b1") == (before != now)));
    let moved: Vec<u64> = from_value(strip["shift"]["moved"].clone()).unwrap();
    assert_eq!(moved.iter().sum::<u64>(), 21846);

    assert_eq!(get("/v1/overview?service=nobody").0, 422);
    assert!(get("/").1.contains("<title>maglev</title>"));
}

#[test]
#[ignore = "needs root, chromium, chromium-driver and curl"]
fn a_browser_sees_traffic_a_drain_and_a_lost_balancer() {
    let (host, listen) = (Host::namespace(), free_address());
    let backends = ["a", "b", "c"].map(|name| Backend::start(&host, name, &[free_address()]));
    let web = service("web", listen, &backends.each_ref().map(Backend::toml), "");
    let large = service("large", free_address(), &pool(1000), UNCHECKED);
    let mut balancer = Balancer::start_on(&host, MAGLEV, &(web + &large));
    let load = Load::start(&host, listen, LoadShape { connections: 20, ..LoadShape::default() });
    let browser = Browser::open(&host, balancer.http());
    let column = |n: usize| browser.texts(&format!("#backends td:nth-child({n})"));
    browser.sees("#states", "3 up");
    assert_eq!(column(5), ["33.33%"; 3]);
    browser.sees("#charts b", "kB in");

    balancer.ask(&["backend", "drain", "web", "b"]);
    browser.sees("#states", "1 draining · 2 up");
    assert_eq!((column(1)[0].as_str(), column(5)[0].as_str()), ("b", "0.00%"));
    wait_until("b gets no new flows", || column(6)[0] == "0.00%");
    browser.sees("#shift", "moved 21,846 (33.33%)");
    browser.sees("#events li", "backend \"b\"");
    assert_eq!(browser.texts("#strip .cells:nth-of-type(2) [title$=': b']").len(), 0);
    assert!(browser.texts("#strip .cells:nth-of-type(1) [title$=': b']:not(.kept)").len() > 20);
    load.finish().assert_clean();

    browser.types("#client", "10.1.2.3:4567\n");
    let told = balancer.ask(&["explain", "web", "10.1.2.3:4567", "--json"]);
    let told = &serde_json::from_str::<Value>(&told).unwrap()["backend"];
    browser.sees("#explanation dd", told["address"].as_str().unwrap());

    balancer.ask(&["backend", "drain", "large", "b777"]);
    browser.clicks("#services a:last-child");
    browser.sees("#states", "1 draining · 999 up");
    assert_eq!((column(1)[0].as_str(), browser.texts("#pool i").len()), ("b777", 1000));
    browser.types("#backend-filter", "B998");
    assert_eq!(column(1), ["b998"]);
    browser.assert_no_errors();

    balancer.kill();
    browser.sees("#problems", "does not answer");
    balancer.restart();
    wait_until("the warning goes", || browser.texts("#problems") == [""]);
}

#[test]
#[ignore = "needs root, chromium, chromium-driver and curl"]
fn hostile_names_stay_text_in_the_page() {
    let (host, listen) = (Host::namespace(), free_address());
    let plain = service("plain", free_address(), &pool(1), UNCHECKED);
    let hostile = service(HOSTILE, listen, &[named(HOSTILE, free_address())], UNCHECKED);
    let balancer = Balancer::start_on(&host, MAGLEV, &format!("{plain}{hostile}"));
    let browser = Browser::open(&host, balancer.http());
    browser.sees("#services a", HOSTILE);
    browser.clicks("#services a:last-child");
    assert_eq!(browser.sees("#name", "img"), HOSTILE);
    assert_eq!(browser.sees("#backends td", "img"), HOSTILE);
    browser.types("#client", "10.1.2.3:4567\n");
    browser.sees("#explanation dd", HOSTILE);

    balancer.ask(&["backend", "drain", HOSTILE, HOSTILE]);
    drop(host.connect(listen));
    browser.sees("#events li", "<img src=x onerror=alert(1)>");
    browser.sees("#drops", "no backend1");
    browser.sees("#problems", "No backend takes new flows");
    assert_eq!(browser.texts("img").len(), 0);
    browser.assert_no_errors();

    balancer.reload(&plain);
    browser.sees("#name", "plain");
}
