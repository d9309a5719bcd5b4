//! An unmodified nginx, as a backend or as a peer.

use std::net::SocketAddr;
use std::path::Path;

use tempfile::TempDir;

use crate::process::allow_all_files;
use crate::{Host, Process};

/// A running nginx, killed on drop.
pub struct Nginx {
    pub process: Process,
    folder: TempDir,
}

impl Nginx {
    /// A web server that answers every request with `name client_ip\n`.
    #[track_caller]
    pub fn http(host: &Host, name: &str, addresses: &[SocketAddr]) -> Self {
        let listen: String =
            addresses.iter().map(|address| format!("listen {address} backlog=4096;")).collect();
        let config = format!(
            r#"http {{
                access_log off;
                keepalive_requests 1000000000;
                server {{ {listen} location / {{ return 200 "{name} $remote_addr\n"; }} }}
            }}"#
        );
        Self::start(host, 1, &config)
    }

    /// Starts nginx with `config`, its `http` or `stream` blocks, and returns once it listens.
    #[track_caller]
    pub fn start(host: &Host, workers: usize, config: &str) -> Self {
        let folder = TempDir::new().expect("a folder for nginx");
        let modules = match config.contains("stream {") {
            true => "load_module /usr/lib/nginx/modules/ngx_stream_module.so;",
            false => "",
        };
        let connections = allow_all_files().min(100_000);
        let config = format!(
            "{modules}
            daemon off;
            user root;
            pid nginx.pid;
            worker_processes {workers};
            events {{ worker_connections {connections}; }}
            {config}"
        );
        let file = folder.path().join("nginx.conf");
        std::fs::write(&file, config).expect("writing nginx's config");
        let mut command = host.command("nginx");
        command.args(["-e", "stderr", "-p"]).arg(folder.path()).arg("-c").arg(file);
        let mut process = Process::spawn(&mut command);
        // nginx writes this file after it has opened its listeners.
        process.wait_until_ready(|| folder.path().join("nginx.pid").exists());
        Self { process, folder }
    }

    /// The folder against which the config's relative paths are read.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}
