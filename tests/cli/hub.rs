//! Downloads, from a hub on loopback that fails as real ones do.
#![cfg(feature = "hub")]

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use crate::support::*;

const COMMIT: &str = "c0ffeec0ffeec0ffeec0ffeec0ffeec0ffeec0ff";
const TOKEN: &str = "hf_secret";
const JOB: &str = "--method magnitude --force -vv --output out --model";

#[derive(Clone, Debug)]
struct Request {
    is_get: bool,
    path: String,
    authorization: Option<String>,
    start: usize,
}

impl Request {
    fn file(&self) -> &str {
        self.path.split_once("/resolve/").and_then(|(_, rest)| rest.split_once('/')).unwrap().1
    }

    fn gets_weights(&self) -> bool {
        self.is_get && self.file() == "model.safetensors"
    }
}

fn reply(status: u32, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
    [head.as_bytes(), body].concat()
}

/// Serves the sandbox's `tiny` under any name.
struct Hub {
    address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Hub {
    /// `spoil` may change each reply.
    fn new(sandbox: &Sandbox, spoil: impl Fn(&Request, Vec<u8>) -> Vec<u8> + Send + 'static) -> Self {
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), sandbox.path("tiny"));
        let hub = Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = hub.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
                let request = Request {
                    is_get: head[0].starts_with("GET"),
                    path: head[0].split(' ').nth(1).unwrap().into(),
                    authorization: header("authorization: ").map(String::from),
                    start: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
                };
                requests.lock().unwrap().push(request.clone());
                let mut bytes = spoil(&request, Self::answer(&request, folder.join(request.file())));
                if !request.is_get {
                    bytes.truncate(bytes.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
                }
                stream.write_all(&bytes).ok();
            }
        });
        hub
    }

    fn answer(request: &Request, file: PathBuf) -> Vec<u8> {
        let Ok(bytes) = std::fs::read(file) else { return reply(404, "x-error-code: EntryNotFound\r\n", b"") };
        let about = format!("x-repo-commit: {COMMIT}\r\netag: \"{}\"\r\n", request.file().replace('/', "-"));
        let range = format!("content-range: bytes {}-{}/{}\r\n", request.start, bytes.len() - 1, bytes.len());
        if request.start > 0 { reply(206, &range, &bytes[request.start..]) } else { reply(200, &about, &bytes) }
    }

    fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    fn command(&self, sandbox: &Sandbox, arguments: &str) -> Command {
        let mut command = sandbox.command(arguments);
        command.env_clear().env("HF_HOME", sandbox.path("home")).env("HF_TOKEN", TOKEN);
        command.env("HF_ENDPOINT", format!("http://{}/", self.address));
        command
    }
}

/// A run must end with this status, and say these words but no secret.
#[track_caller]
fn expect(command: &mut Command, status: i32, words: &[&str]) {
    let output = command.output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{said}");
    assert!(words.iter().all(|word| said.contains(word)) && !said.contains("secret"), "wanted {words:?} in {said}");
}

fn assert_weights_are_cached(sandbox: &Sandbox, repository: &str) {
    let cached = format!("home/hub/models--{repository}/snapshots/{COMMIT}/model.safetensors");
    assert!(sandbox.read(&cached) == sandbox.read("tiny/model.safetensors"));
}

#[test]
fn only_the_needed_files_are_fetched_and_only_once() {
    let sandbox = Sandbox::new();
    sandbox.shard();
    sandbox.write("tiny/pytorch_model.bin", "PK");
    let hub = Hub::new(&sandbox, |_, usual| usual);
    expect(hub.command(&sandbox, &format!("{JOB} org/name")).env("HF_HUB_OFFLINE", "1"), 1, &["HF_HUB_OFFLINE"]);
    assert!(hub.take_requests().is_empty());
    expect(&mut hub.command(&sandbox, &format!("{JOB} org/name")), 0, &["KiB of org/name"]);
    let requests = hub.take_requests();
    assert_eq!(
        requests.iter().filter(|request| request.is_get).map(Request::file).collect::<Vec<_>>().join(" "),
        "model.safetensors.index.json config.json tokenizer.json tokenizer_config.json a.safetensors b.safetensors"
    );
    assert!(requests.iter().all(|request| request.authorization == Some(format!("Bearer {TOKEN}"))));
    assert!(requests[1..].iter().all(|request| request.path.starts_with(&format!("/org/name/resolve/{COMMIT}/"))));
    assert_eq!(sandbox.read("home/hub/models--org--name/refs/main"), COMMIT.as_bytes());
    assert!(sandbox.read("out/README.md").starts_with(b"---\nbase_model: \"org/name\"\n"));
    for file in sandbox.list("out") {
        assert!(!String::from_utf8_lossy(&sandbox.read(&format!("out/{file}"))).contains("secret"), "{file}");
    }
    for name in ["org/name", &format!("org/name@{COMMIT}")] {
        expect(&mut hub.command(&sandbox, &format!("{JOB} {name}")), 0, &[]);
    }
    assert!(hub.take_requests().is_empty());
}

#[test]
fn redirects_are_followed_and_secrets_go_to_the_endpoint_alone() {
    let sandbox = Sandbox::new();
    let store = Hub::new(&sandbox, |_, usual| usual);
    let (address, size) = (store.address.clone(), sandbox.read("tiny/model.safetensors").len());
    let hub = Hub::new(&sandbox, move |request, usual| match request.path.starts_with("/word/") {
        true => reply(307, &format!("location: /owner{}\r\n", request.path), b""),
        false if request.file() == "model.safetensors" => {
            let about = format!("x-repo-commit: {COMMIT}\r\nx-linked-etag: \"ab\"\r\nx-linked-size: {size}\r\n");
            reply(302, &format!("{about}location: http://{address}{}\r\n", request.path), b"")
        }
        false => usual,
    });
    for (login, authorization) in [("", "Bearer hf_saved"), ("me:secret@", "Basic bWU6c2VjcmV0")] {
        sandbox.write("home/token", "hf_saved\n");
        let mut command = hub.command(&sandbox, &format!("{JOB} word"));
        expect(command.env_remove("HF_TOKEN").env("HF_ENDPOINT", format!("http://{login}{}", hub.address)), 0, &[]);
        assert_weights_are_cached(&sandbox, "word");
        assert!(hub.take_requests().iter().all(|request| request.authorization.as_deref() == Some(authorization)));
        assert!(matches!(store.take_requests()[..], [Request { is_get: true, authorization: None, .. }]));
        std::fs::remove_dir_all(sandbox.path("home")).unwrap();
    }
}

#[test]
fn a_download_that_breaks_goes_on_where_it_was() {
    for takes_ranges in [true, false] {
        let (sandbox, attempts) = (Sandbox::new(), AtomicU32::new(0));
        let whole = reply(200, "", &sandbox.read("tiny/model.safetensors"));
        let hub = Hub::new(&sandbox, move |request, usual| {
            match request.gets_weights().then(|| attempts.fetch_add(1, Ordering::Relaxed)) {
                Some(0) => reply(200, "", b"<h1>Please sign in</h1>"),
                Some(1) => usual[..usual.len() / 2].into(),
                Some(2) => reply(429, "retry-after: 0\r\n", b"Slow down"),
                Some(_) if !takes_ranges => whole.clone(),
                _ => usual,
            }
        });
        expect(&mut hub.command(&sandbox, &format!("{JOB} org/name")), 0, &["429; trying again"]);
        assert_weights_are_cached(&sandbox, "org--name");
        assert!(hub.take_requests().last().unwrap().start > 100_000);
    }
}

#[test]
fn a_server_that_keeps_failing_leaves_nothing_that_looks_whole() {
    let sandbox = Sandbox::new();
    let busy = reply(503, "retry-after: 0\r\n", TOKEN.as_bytes());
    let hub = Hub::new(&sandbox, move |request, usual| if request.gets_weights() { busy.clone() } else { usual });
    expect(&mut hub.command(&sandbox, &format!("{JOB} org/name")), 1, &["model.safetensors failed 5 times", "503"]);
    expect(&mut Hub::new(&sandbox, |_, usual| usual).command(&sandbox, &format!("{JOB} org/name")), 0, &[]);
    assert_weights_are_cached(&sandbox, "org--name");
}

#[test]
fn a_server_that_stalls_or_hangs_up_is_given_up_on() {
    let (sandbox, attempts) = (Sandbox::new(), AtomicU32::new(0));
    let hub = Hub::new(&sandbox, move |_, _| {
        if attempts.fetch_add(1, Ordering::Relaxed) == 0 {
            std::thread::sleep(std::time::Duration::from_secs(2));
        }
        b"no HTTP\r\n\r\n".into()
    });
    let mut command = hub.command(&sandbox, &format!("{JOB} org/name"));
    command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1").env("HF_ENDPOINT", format!("http://me:secret@{}", hub.address));
    expect(&mut command, 1, &["timed out; trying again", "check the network"]);
}

#[test]
fn refusals_say_what_to_do() {
    let sandbox = Sandbox::new();
    let refusal =
        |status, code: &str| reply(status, &format!("x-error-code: {code}\r\nx-error-message: {TOKEN}\r\n"), b"");
    for (answer, word) in [
        (refusal(403, "GatedRepo"), "accept its terms"),
        (refusal(401, "RepoNotFound"), "check the name"),
        (refusal(404, "RevisionNotFound"), "no revision v2"),
        (refusal(404, "EntryNotFound"), "no config.json"),
        (reply(200, "etag: a\r\nx-repo-commit: ../..\r\n", b""), "HF_ENDPOINT"),
        (reply(307, "location: config.json\r\n", b""), "without end"),
    ] {
        let hub = Hub::new(&sandbox, move |_, _| answer.clone());
        expect(&mut hub.command(&sandbox, &format!("{JOB} org/name@v2")), 1, &["org/name", word]);
    }
    let hub = Hub::new(&sandbox, |_, usual| usual);
    let run = || hub.command(&sandbox, &format!("{JOB} org/name"));
    expect(run().env("HF_ENDPOINT", "me:secret@127.0.0.1"), 1, &["HF_ENDPOINT"]);
    expect(run().env("HF_TOKEN", "hf_secret\nmore"), 1, &["HF_TOKEN"]);
    expect(run().env("HF_HUB_CACHE", "text.jsonl"), 1, &["cannot write the cache"]);
    std::fs::rename(sandbox.path("tiny/model.safetensors"), sandbox.path("tiny/pytorch_model.bin")).unwrap();
    expect(&mut run(), 1, &["pickle", "save_pretrained"]);
    assert!(hub.take_requests().iter().all(|request| !request.is_get));
}

#[test]
fn a_file_of_a_data_set_is_fetched_when_it_is_needed() {
    let sandbox = Sandbox::new();
    sandbox.write("tiny/en/train.jsonl", sandbox.read("text.jsonl"));
    let hub = Hub::new(&sandbox, |_, usual| usual);
    let [there, missing] = ["train", "test"].map(|file| format!("hf://datasets/org/set@refs/pr/1/en/{file}.jsonl"));
    let [score, _] = sandbox.succeed("eval tiny --windows 2 --device cpu --text text.jsonl");
    let eval = |text: &str| hub.command(&sandbox, &format!("eval tiny --windows 2 --device cpu --text {text}"));
    expect(&mut eval(&format!("{there} {missing}")), 0, &[&score]);
    assert_eq!(hub.take_requests()[0].path, "/datasets/org/set/resolve/refs%2Fpr%2F1/en/train.jsonl");
    expect(eval(&there).env("HF_HUB_OFFLINE", "1"), 0, &[&score]);
    expect(&mut eval(&missing), 1, &["org/set", "no en/test.jsonl"]);
}
