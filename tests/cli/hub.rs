//! Downloads, from a hub on loopback that fails as real ones do.
#![cfg(feature = "hub")]

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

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
    /// The last byte of the range, if the request gives one.
    last: Option<usize>,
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
    /// Starts the server. `spoil` may change each reply.
    fn new(sandbox: &Sandbox, spoil: impl Fn(&Request, Vec<u8>) -> Vec<u8> + Send + 'static) -> Self {
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), sandbox.path("tiny"));
        let hub = Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = hub.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let head: Vec<_> =
                    BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
                let range = header("range: bytes=").and_then(|range| range.split_once('-'));
                let request = Request {
                    is_get: head[0].starts_with("GET"),
                    path: head[0].split(' ').nth(1).unwrap().into(),
                    authorization: header("authorization: ").map(String::from),
                    start: range.map_or(0, |(start, _)| start.parse().unwrap()),
                    last: range.and_then(|(_, last)| last.parse().ok()),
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
        let about = format!("x-repo-commit: {COMMIT}\r\netag: \"{:x}\"\r\n", Sha256::digest(&bytes));
        let last = request.last.unwrap_or(bytes.len() - 1);
        let range = format!("content-range: bytes {}-{last}/{}\r\n", request.start, bytes.len());
        match request.start > 0 || request.last.is_some() {
            true => reply(206, &range, &bytes[request.start..=last]),
            false => reply(200, &about, &bytes),
        }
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
            std::thread::sleep(Duration::from_secs(2));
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

#[test]
fn a_damaged_file_never_enters_the_cache() {
    let sandbox = Sandbox::new();
    let job = format!("{JOB} org/name");
    let flipping = Hub::new(&sandbox, |request, mut usual| {
        *usual.last_mut().unwrap() ^= u8::from(request.gets_weights());
        usual
    });
    expect(&mut flipping.command(&sandbox, &job), 1, &["model.safetensors failed its checksum"]);
    let (blobs, hash) = ("home/hub/models--org--name/blobs", Sha256::digest(sandbox.read("tiny/model.safetensors")));
    assert!(sandbox.list(blobs).iter().all(|blob| !blob.starts_with(&format!("{hash:x}"))));

    // Damage that was there before is mended, both in a blob and in the start of an unfinished download.
    sandbox.write(&format!("{blobs}/{hash:x}"), "damaged");
    sandbox.write(&format!("{blobs}/{hash:x}.incomplete"), "damaged");
    expect(&mut Hub::new(&sandbox, |_, usual| usual).command(&sandbox, &job), 0, &["discarded"]);
    assert_weights_are_cached(&sandbox, "org--name");

    // A small file goes by its git object id, which `git hash-object` gives for "hello\n".
    let about = format!("x-repo-commit: {COMMIT}\r\netag: \"ce013625030ba8dba906f756967f9e9ca394464a\"\r\n");
    for (licence, status) in [(b"hallo\n", 1), (b"hello\n", 0)] {
        let answer = reply(200, &about, licence);
        let hub =
            Hub::new(&sandbox, move |request, usual| if request.file() == "LICENSE" { answer.clone() } else { usual });
        expect(&mut hub.command(&sandbox, &format!("{JOB} org/other")), status, &[]);
    }
}

#[test]
fn a_cache_that_another_tool_has_partly_filled_is_completed() {
    let (sandbox, job) = (Sandbox::new(), format!("{JOB} org/name"));
    sandbox.write("home/hub/models--org--name/refs/main", COMMIT);
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        sandbox.write(
            &format!("home/hub/models--org--name/snapshots/{COMMIT}/{file}"),
            sandbox.read(&format!("tiny/{file}")),
        );
    }
    let down = Hub::new(&sandbox, |_, _| reply(503, "", b""));
    expect(
        down.command(&sandbox, &job).env("TRANSFORMERS_OFFLINE", "1"),
        0,
        &["no tokenizer_config.json", "TRANSFORMERS_OFFLINE"],
    );
    expect(&mut down.command(&sandbox, &job), 0, &["no tokenizer_config.json", "503"]);
    assert_eq!(down.take_requests().len(), 1);

    let hub = Hub::new(&sandbox, |_, usual| usual);
    expect(&mut hub.command(&sandbox, &job), 0, &[]);
    assert_eq!(sandbox.read("out/tokenizer_config.json"), sandbox.read("tiny/tokenizer_config.json"));
    assert!(hub.take_requests().iter().all(|request| request.path.contains(COMMIT) && !request.gets_weights()));
    expect(&mut hub.command(&sandbox, &job), 0, &[]);
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_download_that_makes_progress_is_never_given_up_on() {
    let sandbox = Sandbox::new();
    let piece = sandbox.read("tiny/model.safetensors").len() / 8;
    let hub = Hub::new(&sandbox, move |request, mut usual| {
        usual.truncate(if request.gets_weights() { piece } else { usize::MAX });
        usual
    });
    expect(&mut hub.command(&sandbox, &format!("{JOB} org/name")), 0, &[]);
    assert_weights_are_cached(&sandbox, "org--name");
    assert!(hub.take_requests().iter().filter(|request| request.gets_weights()).count() > 8);
}

/// Starts a job, waits until it logs `words` or its first request has come, interrupts it, and checks that it stops.
#[cfg(unix)]
fn interrupt(hub: &Hub, sandbox: &Sandbox, words: Option<&str>) {
    let mut child = hub.command(sandbox, &format!("{JOB} org/name")).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    if let Some(words) = words {
        let line = log.find(|line| line.contains("trying again")).unwrap();
        assert!(line.contains(words), "{line}");
    }
    while hub.take_requests().is_empty() {
        std::thread::sleep(Duration::from_millis(10));
    }
    let start = Instant::now();
    assert!(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(start.elapsed() < Duration::from_secs(10));
}

#[test]
#[cfg(unix)]
fn a_server_says_how_long_to_wait_and_an_interrupt_ends_any_wait() {
    let sandbox = Sandbox::new();
    for (headers, words) in [
        ("retry-after: 90", "in 90 s"),
        ("date: Wed, 21 Oct 2015 07:28:00 GMT\r\nretry-after: Wed, 21 Oct 2015 07:30:00 GMT", "in 120 s"),
        ("ratelimit: \"api\";r=7;t=9, \"resolvers\";r=0;t=255\r\nretry-after: 90", "in 256 s"),
        ("ratelimit: \"resolvers\";r=7;t=255\r\nretry-after: 9999", "in 301 s"),
    ] {
        interrupt(&Hub::new(&sandbox, move |_, _| reply(429, &format!("{headers}\r\n"), b"")), &sandbox, Some(words));
    }
    let silent = Hub::new(&sandbox, |_, usual| {
        std::thread::sleep(Duration::from_secs(60));
        usual
    });
    interrupt(&silent, &sandbox, None);
}

#[test]
fn variables_mean_what_they_do_to_huggingface_hub() {
    let sandbox = Sandbox::new();
    let hub = Hub::new(&sandbox, |_, _| reply(403, "x-error-code: GatedRepo\r\n", b""));
    sandbox.write("user/hf/token", "hf_saved");
    let run = || {
        let mut command = hub.command(&sandbox, &format!("{JOB} org/name"));
        command.env_remove("HF_TOKEN").env("HOME", sandbox.path("user")).env("HF_HOME", "~/hf");
        command
    };
    let token_sent = |command: &mut Command, words: &[&str]| {
        expect(command, 1, words);
        hub.take_requests().remove(0).authorization.unwrap_or_default()
    };
    assert_eq!(token_sent(&mut run(), &[]), "Bearer hf_saved");
    assert_eq!(
        token_sent(run().env("HF_HOME", "none").env("HF_TOKEN_PATH", "${HOME}/hf/token"), &[]),
        "Bearer hf_saved"
    );
    assert_eq!(token_sent(run().env("HUGGING_FACE_HUB_TOKEN", "old"), &[]), "Bearer old");
    assert_eq!(token_sent(run().env("HUGGING_FACE_HUB_TOKEN", "old").env("HF_TOKEN", "new"), &[]), "Bearer new");
    let no_token = "HF_HUB_DISABLE_IMPLICIT_TOKEN";
    assert_eq!(token_sent(run().env("HF_TOKEN", "new").env(no_token, "1"), &[no_token]), "");
    token_sent(run().env("TRANSFORMERS_OFFLINE", "1").env("HF_HUB_OFFLINE", "0"), &["gated"]);
    expect(run().env("TRANSFORMERS_OFFLINE", "yes"), 1, &["TRANSFORMERS_OFFLINE is set"]);
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_dry_run_fetches_only_the_headers_of_the_weights() {
    for is_sharded in [false, true] {
        let sandbox = Sandbox::new();
        if is_sharded {
            sandbox.shard();
        }
        let hub = Hub::new(&sandbox, |_, usual| usual);
        let plan = |model: &str| {
            let output = hub.command(&sandbox, &format!("{JOB} {model} --dry-run --json")).output().unwrap();
            assert!(!String::from_utf8_lossy(&output.stderr).contains("already"));
            let mut plan: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            ["parameters", "parameters_to_prune", "layers_to_prune"].map(|key| number(&plan[key].take()))
        };
        assert_eq!(plan("org/name"), plan("tiny"));
        let mut weights = hub.take_requests();
        weights.retain(|request| request.is_get && request.file().ends_with(".safetensors"));
        assert!(!weights.is_empty() && weights.iter().all(|request| request.last.is_some_and(|last| last < 10_000)));
        // The outline must not pass for a download.
        expect(&mut hub.command(&sandbox, &format!("{JOB} org/name")), 0, &["KiB of org/name"]);
    }
}

#[test]
fn the_code_that_a_config_names_is_downloaded_with_all_that_it_imports() {
    let sandbox = Sandbox::new();
    sandbox.set_config("auto_map", serde_json::json!({ "AutoModel": "modeling.Model" }));
    let files = [("modeling.py", "from .layers import Block\nfrom .gone import X\n"), ("layers.py", "import torch\n")];
    files.iter().for_each(|(name, code)| sandbox.write(&format!("tiny/{name}"), code));
    let hub = Hub::new(&sandbox, |_, usual| usual);
    expect(&mut hub.command(&sandbox, &format!("{JOB} org/name")), 0, &[]);
    assert!(files.iter().all(|(name, code)| sandbox.read(&format!("out/{name}")) == code.as_bytes()));
    hub.take_requests();
    expect(&mut hub.command(&sandbox, &format!("{JOB} org/name")), 0, &[]);
    assert!(hub.take_requests().is_empty());
}
