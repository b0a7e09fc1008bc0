//! Many clients at once, some of which misbehave, on a cache that is too small for them.

use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use super::client::*;
use crate::support::*;

const REQUESTS: usize = 10_000;
const CLIENTS: usize = 64;
/// Logits this close may swap places when a batch is summed in another order.
const NEAR_TIE: f64 = 0.15;

/// A greedy request, and the part of its answer alone that comes before the first near-tie.
fn case(server: &Server, prompt: &str) -> (Value, String) {
    let request = json!({"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": true});
    let answer = server.ask("completions", &with(&request, json!({"logprobs": 2})));
    let tops = answer["choices"][0]["logprobs"]["top_logprobs"].as_array().unwrap().iter();
    let clear_winner = |top: &Value| {
        let [(token, first), (_, second)] = Vec::from_iter(top.as_object()?)[..] else { return None };
        (number(first) - number(second) > NEAR_TIE).then(|| token.clone())
    };
    (request, tops.map_while(clear_winner).collect())
}

fn private_kib(server: &Server) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    status.split_whitespace().skip_while(|&word| word != "RssAnon:").nth(1).unwrap().parse().unwrap()
}

#[test]
fn ten_thousand_requests_get_the_answers_that_they_get_alone_and_leak_nothing() {
    let sandbox = Sandbox::new();
    let (server, mut rng) =
        (Server::start(&sandbox, "tiny --cache-tokens 1536 --prefill-chunk 128"), fastrand::Rng::with_seed(0));
    let stories = stories(&sandbox, 12);
    let prompts =
        (0..200).map(|_| stories[rng.usize(..12)].split(' ').take(rng.usize(3..130)).collect::<Vec<_>>().join(" "));
    let cases = Vec::from_iter(prompts.map(|prompt| case(&server, &prompt)));
    assert!(cases.iter().filter(|(_, sure)| sure.len() > 8).count() > 50, "most answers would go unchecked");

    let send = |number: usize| {
        let (request, sure) = &cases[fastrand::Rng::with_seed(number as u64).usize(..cases.len())];
        let found = match number % 10 {
            0 => {
                let mut connection = server.begin(&with(request, json!({"stream": true, "max_tokens": 60})));
                return connection.read_exact(&mut [0; 400]).unwrap();
            }
            1 => {
                let faults =
                    [json!({"top_p": 2}), json!({"prompt": [9999]}), json!({"max_tokens": 999}), json!({"x": 1})];
                let body = faults
                    .get(number / 10 % 5)
                    .map_or(request.to_string()[..20].into(), |own| with(request, own.clone()).to_string());
                return assert_eq!(outcome(server.post("completions", body)).0, 400);
            }
            2..6 => joined(&server.stream("completions", request)),
            _ => text(&server.ask("completions", request)).into(),
        };
        assert!(found.starts_with(sure), "{request}: {found:?}, but alone {sure:?}");
    };
    let memory_after = |numbers: std::ops::Range<usize>| {
        let next = AtomicUsize::new(numbers.start);
        let client = || {
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|own| numbers.contains(own)).for_each(send)
        };
        std::thread::scope(|scope| (0..CLIENTS).for_each(|_| _ = scope.spawn(client)));
        server.wait_for("cache_pages_in_use", 0.0);
        private_kib(&server)
    };
    let (early, late) = (memory_after(0..REQUESTS / 4), memory_after(REQUESTS / 4..REQUESTS));
    let counts =
        ["preemptions_total", "reused_tokens_total", "responses_total{status=\"400\"}"].map(|own| server.metric(own));
    println!("{early} KiB, and then {late}; preemptions, reused tokens and refusals: {counts:?}");
    assert!(late - early < 4096.0 && counts[0] > 0.0 && counts[1] > 0.0 && counts[2] == (REQUESTS / 10) as f64);
    assert!(!server.get("/metrics").send().unwrap().text().unwrap().contains("status=\"5"));
}
