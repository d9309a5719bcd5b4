//! Headless Chromium, driven through WebDriver.

use maglev_testkit::{Host, Process, free_address, stdout_of, wait_for};
use serde_json::{Value, json};
use std::net::SocketAddr;
use tempfile::TempDir;

pub struct Browser {
    host: Host,
    session: String,
    _driver: Process,
    _profile: TempDir,
}

impl Browser {
    /// Opens the dashboard at `address`. The browser can reach nothing but `host`'s loopback.
    pub fn open(host: &Host, address: SocketAddr) -> Self {
        let (driver, profile) = (free_address(), TempDir::new().unwrap());
        let mut command = host.command("chromedriver");
        command.arg(format!("--port={}", driver.port())).env("TMPDIR", profile.path());
        let mut process = Process::spawn(&mut command);
        process.wait_until_ready(|| host.connect(driver).is_ok());
        let mut browser = Self {
            host: host.clone(),
            session: format!("http://{driver}/session"),
            _driver: process,
            _profile: profile,
        };
        // A namespace takes root, and as root Chromium starts only without its sandbox.
        let args = ["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1280,1000"];
        let wishes = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "ALL" } });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": wishes } }));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.post("/url", json!({ "url": format!("http://{address}/") }));
        browser
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let mut curl = self.host.command("curl");
        curl.args(["-sS", "--fail-with-body", "--max-time", "120", "--noproxy", "*"]);
        curl.args(["--json", &body.to_string(), &format!("{}{path}", self.session)]);
        serde_json::from_str::<Value>(&stdout_of(&mut curl)).unwrap()["value"].take()
    }

    /// The text of each element that `selector` matches.
    #[track_caller]
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)";
        let texts = self.post("/execute/sync", json!({ "script": script, "args": [selector] }));
        serde_json::from_value(texts).unwrap()
    }

    /// Waits until such an element's text holds `part`.
    #[track_caller]
    pub fn sees(&self, selector: &str, part: &str) -> String {
        wait_for(&format!("{selector} shows {part:?}"), || {
            self.texts(selector).into_iter().find(|text| text.contains(part))
        })
    }

    /// Types into a field. A line break is the Enter key.
    #[track_caller]
    pub fn types(&self, selector: &str, text: &str) {
        let found = self.post("/element", json!({ "using": "css selector", "value": selector }));
        let id = found.as_object().and_then(|found| found.values().next()?.as_str()).unwrap();
        self.post(&format!("/element/{id}/value"), json!({ "text": text }));
    }

    /// Finds and clicks in one step, since the page may replace the element at any poll.
    #[track_caller]
    pub fn clicks(&self, selector: &str) {
        let script = "document.querySelector(arguments[0]).click()";
        self.post("/execute/sync", json!({ "script": script, "args": [selector] }));
    }

    /// Fails if a script threw, a request failed or the content policy was breached.
    #[track_caller]
    pub fn assert_no_errors(&self) {
        assert_eq!(self.post("/se/log", json!({ "type": "browser" })), json!([]));
    }
}
