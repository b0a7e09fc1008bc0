//! A running server, and ways to talk to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

use crate::support::Sandbox;

pub struct Server {
    pub child: Child,
    pub url: String,
    pub client: Client,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

impl Server {
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        Self::of(&mut sandbox.command(&format!("serve --port 0 {arguments}")))
    }

    pub fn of(command: &mut Command) -> Self {
        let (mut child, mut url) =
            (command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(), String::new());
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut url).unwrap();
        assert!(url.starts_with("http://"), "{:?}", child.wait_with_output());
        let client = Client::builder().no_proxy().timeout(Duration::from_secs(300)).build().unwrap();
        Self { child, url: url.trim().into(), client }
    }

    pub fn get(&self, route: &str) -> RequestBuilder {
        self.client.get(format!("{}{route}", self.url))
    }

    pub fn post(&self, route: &str, body: impl ToString) -> RequestBuilder {
        self.client.post(format!("{}/v1/{route}", self.url)).body(body.to_string())
    }

    /// The answer to a request that must succeed.
    #[track_caller]
    pub fn ask(&self, route: &str, body: &Value) -> Value {
        let (status, answer) = outcome(self.post(route, body));
        assert_eq!(status, 200, "{body}: {answer}");
        answer
    }

    /// The chunks of a streamed answer, which must end properly.
    pub fn stream(&self, route: &str, body: &Value) -> Vec<Value> {
        let body = with(body, serde_json::json!({"stream": true}));
        chunks(&self.post(route, body).send().unwrap().text().unwrap())
    }

    /// Sends a completion on a connection of its own, and reads nothing.
    pub fn begin(&self, body: &Value) -> TcpStream {
        let (mut stream, body) = (TcpStream::connect(&self.url["http://".len()..]).unwrap(), body.to_string());
        let head = format!("POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.write_all((head + &body).as_bytes()).unwrap();
        stream
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").send().unwrap().text().unwrap();
        text.lines().find_map(|line| line.strip_prefix(&format!("tb_prune_{name} "))?.parse().ok()).unwrap_or(0.0)
    }

    #[track_caller]
    pub fn wait_for(&self, name: &str, value: f64) {
        let start = Instant::now();
        while self.metric(name) != value {
            assert!(start.elapsed().as_secs() < 120, "{name} stays at {}", self.metric(name));
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn terminate(&self) {
        assert!(
            Command::new("sh").args(["-c", &format!("kill -TERM {}", self.child.id())]).status().unwrap().success()
        );
    }

    /// Waits for it to end well, and gives its log.
    pub fn log(mut self) -> String {
        let mut log = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        assert!(self.child.wait().unwrap().success(), "{log}");
        log
    }
}

pub fn outcome(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().unwrap();
    (response.status().as_u16(), serde_json::from_str(&response.text().unwrap()).unwrap())
}

pub fn chunks(events: &str) -> Vec<Value> {
    let events = events.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{events}"));
    events.split_terminator("\n\n").map(|event| serde_json::from_str(&event["data: ".len()..]).unwrap()).collect()
}

/// The text in the chunks of a completion or a chat with one choice.
pub fn joined(chunks: &[Value]) -> String {
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
    choices.filter_map(|own| own["text"].as_str().or(own["delta"]["content"].as_str())).collect()
}

pub fn text(answer: &Value) -> &str {
    answer["choices"][0]["text"].as_str().unwrap()
}

/// An object with some fields added or replaced.
pub fn with(object: &Value, more: Value) -> Value {
    [object, &more].into_iter().flat_map(|own| own.as_object().unwrap().clone()).collect()
}

/// The first stories that the built-in model was trained on.
pub fn stories(sandbox: &Sandbox, count: usize) -> Vec<String> {
    let rows = serde_json::Deserializer::from_reader(std::fs::File::open(sandbox.path("text.jsonl")).unwrap());
    rows.into_iter::<Value>().take(count).map(|row| row.unwrap()["text"].as_str().unwrap().into()).collect()
}
