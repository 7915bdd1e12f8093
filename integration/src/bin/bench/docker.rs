//! An API client for the host's real Docker. The `docker` command would add its start-up time to each
//! measurement.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ecsd_lab::{Host, wait};
use serde_json::Value;

pub struct Docker(PathBuf);

impl Docker {
    pub fn of(host: &Host) -> Docker {
        Docker(host.path("/run/docker.sock"))
    }

    fn exchange(&self, method: &str, path: &str, body: &str) -> String {
        let mut socket = UnixStream::connect(&self.0).expect("connect to Docker");
        socket.set_read_timeout(Some(wait::timeout())).expect("set a deadline");
        // A reply in HTTP/1.0 has no chunks, and ends with the connection.
        let request = format!(
            "{method} {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        socket.write_all(request.as_bytes()).expect("send a request to Docker");
        let mut reply = String::new();
        socket.read_to_string(&mut reply).expect("read Docker's reply");
        reply
    }

    pub fn pull(&self, image: &str) {
        let progress = self.exchange("POST", &format!("/images/create?fromImage={image}"), "");
        assert!(
            progress.contains("Downloaded newer image"),
            "Docker did not pull {image}: {progress}"
        );
    }

    /// Returns `None` for a 404. Any other failure is fatal.
    pub fn try_call(&self, method: &str, path: &str, body: &str) -> Option<Value> {
        let reply = self.exchange(method, path, body);
        match (reply.split(' ').nth(1), reply.split_once("\r\n\r\n")) {
            (Some("404"), _) => None,
            (Some("204"), _) => Some(Value::Null),
            (Some("200" | "201"), Some((_, body))) => {
                Some(serde_json::from_str(body).expect("Docker answers in JSON"))
            }
            _ => panic!("Docker refused {method} {path}: {reply}"),
        }
    }

    pub fn call(&self, method: &str, path: &str, body: &str) -> Value {
        self.try_call(method, path, body)
            .unwrap_or_else(|| panic!("Docker answered 404 to {method} {path}"))
    }

    pub fn inspect(&self, container: &str) -> Option<Value> {
        self.try_call("GET", &format!("/containers/{container}/json"), "")
    }
}
