//! The published forms of tasks, and the prompts that lm-evaluation-harness makes of them with no examples.

use serde_json::Value;

use super::score::Metric;

/// A question, as pairs of a context and its continuation.
#[derive(Debug, PartialEq)]
pub struct Question {
    pub pairs: Vec<[String; 2]>,
    /// The right one of the pairs.
    pub gold: usize,
    pub metric: Metric,
}

const LETTERS: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";
const FORMS: &str = "give each row \"context\", \"choices\" and \"gold\", or \"context\" and \"target\", \
                     or use the published form of HellaSwag, ARC, PIQA, WinoGrande, MMLU or LAMBADA";

type Fault = String;

/// Tells a record's form by its fields. A blank record and a row of column names give `None`.
pub fn parse(record: &Value, file_stem: &str) -> Result<Option<Question>, Fault> {
    let has = |key: &str| !record[key].is_null();
    let text = |key: &str| record[key].as_str().ok_or(format!("\"{key}\" is missing or is no string; {FORMS}"));
    let question = match record {
        Value::Null => return Ok(None),
        Value::String(line) if line.is_empty() => return Ok(None),
        Value::String(passage) => last_word(passage)?,
        Value::Array(_) => match strings(record, "the row")?[..] {
            ref cells if cells.iter().all(|cell| cell.trim().is_empty()) => return Ok(None),
            [_, _, _, _, _, name] if name.trim().eq_ignore_ascii_case("answer") => return Ok(None),
            [question, a, b, c, d, answer] => {
                let subject = ["_test", "_val", "_dev"].iter().find_map(|split| file_stem.strip_suffix(split));
                mmlu(subject, question, &[a, b, c, d], &answer.into())?
            }
            _ => return Err("a row of CSV must have a question, four choices and a letter, between commas".into()),
        },
        _ if has("context") && has("choices") => {
            choices(text("context")?, strings(&record["choices"], "\"choices\"")?, number(&record["gold"], "gold", 0)?)
        }
        _ if has("context") && has("target") => greedy(text("context")?, text("target")?)?,
        _ if has("endings") => {
            let context = format!("{}: {} {}", text("activity_label")?, text("ctx_a")?, capitalized(text("ctx_b")?));
            let endings = Vec::from_iter(strings(&record["endings"], "\"endings\"")?.into_iter().map(without_markup));
            choices(&without_markup(&context), endings, number(&record["label"], "label", 0)?)
        }
        _ if has("goal") => {
            let context = format!("Question: {}\nAnswer:", text("goal")?);
            choices(&context, vec![text("sol1")?, text("sol2")?], number(&record["label"], "label", 0)?)
        }
        _ if has("option1") => {
            let (before, after) =
                text("sentence")?.split_once('_').ok_or("\"sentence\" has no _ to fill in; add one")?;
            let pair = |option| [format!("{before}{option}"), format!(" {}", after.trim())];
            let pairs = vec![pair(text("option1")?), pair(text("option2")?)];
            Question { pairs, gold: number(&record["answer"], "answer", 1)?, metric: Metric::Accuracy }
        }
        _ if has("answerKey") => arc(record)?,
        _ if has("question") && record["choices"].is_array() => {
            let options = strings(&record["choices"], "\"choices\"")?;
            mmlu(record["subject"].as_str(), text("question")?, &options, &record["answer"])?
        }
        _ if has("text") => last_word(text("text")?)?,
        _ => return Err(format!("the row is no question; {FORMS}")),
    };
    match question.pairs.len() {
        count @ ..2 if question.metric != Metric::Greedy => Err(format!("it has {count} choices; give two or more")),
        count if question.gold >= count => Err(format!("its answer is past its {count} choices; count them from 0")),
        _ => Ok(Some(question)),
    }
}

fn strings<'a>(list: &'a Value, name: &str) -> Result<Vec<&'a str>, Fault> {
    let items = list.as_array().and_then(|items| items.iter().map(Value::as_str).collect());
    items.ok_or(format!("{name} is no list of strings; make it one"))
}

/// A label that counts from `first`, as a number or as its digits.
fn number(label: &Value, key: &str, first: u64) -> Result<usize, Fault> {
    let whole = label.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as u64);
    let index = whole.or_else(|| label.as_str()?.trim().parse().ok()).and_then(|number| number.checked_sub(first));
    index.map(|index| index as usize).ok_or_else(|| unlabelled(key))
}

fn unlabelled(key: &str) -> Fault {
    format!("\"{key}\" names none of the choices; a test split often has no answers, so give the validation split")
}

fn choices(context: &str, options: Vec<impl AsRef<str>>, gold: usize) -> Question {
    let pairs = options.iter().map(|option| [context.into(), format!(" {}", option.as_ref())]).collect();
    Question { pairs, gold, metric: Metric::NormalizedAccuracy }
}

fn greedy(context: &str, target: &str) -> Result<Question, Fault> {
    match target.trim().is_empty() {
        true => Err("it has no last word to predict; give it one".into()),
        false => Ok(Question { pairs: vec![[context.into(), target.into()]], gold: 0, metric: Metric::Greedy }),
    }
}

fn last_word(passage: &str) -> Result<Question, Fault> {
    let (context, word) = passage.split_at(passage.rfind(' ').ok_or(format!("the text is one word; {FORMS}"))?);
    greedy(context, word)
}

/// The hub's form has a list of texts and one of labels. The original has a list of objects, inside the question.
fn arc(record: &Value) -> Result<Question, Fault> {
    let column = |key: &str| match record["question"]["choices"].as_array() {
        Some(options) => options.iter().map(|option| option[key].clone()).collect(),
        None => record["choices"][key].clone(),
    };
    let (texts, labels, question) = (column("text"), column("label"), &record["question"]);
    let stem = question.as_str().or(question["stem"].as_str()).ok_or("\"question\" is no string; make it one")?;
    let is_key = |label: &&str| record["answerKey"] == **label;
    let gold = strings(&labels, "the choices' \"label\"")?.iter().position(is_key).ok_or(unlabelled("answerKey"))?;
    Ok(choices(&format!("Question: {stem}\nAnswer:"), strings(&texts, "the choices' \"text\"")?, gold))
}

fn mmlu(subject: Option<&str>, question: &str, options: &[&str], answer: &Value) -> Result<Question, Fault> {
    if options.len() > LETTERS.len() {
        return Err("it has more choices than there are letters; use \"context\", \"choices\" and \"gold\"".into());
    }
    let about = subject.filter(|name| !name.is_empty()).map(|name| {
        format!("The following are multiple choice questions (with answers) about {}.\n\n", name.replace('_', " "))
    });
    let list = String::from_iter(LETTERS.chars().zip(options).map(|(letter, own)| format!("{letter}. {own}\n")));
    let context = format!("{}{}\n{list}Answer:", about.unwrap_or_default(), question.trim());
    let lettered = answer.as_str().map(str::trim).filter(|own| own.len() == 1).and_then(|own| LETTERS.find(own));
    let gold = lettered.map_or_else(|| number(answer, "answer", 0), Ok)?;
    let letters = (0..options.len()).map(|index| &LETTERS[index..=index]).collect();
    Ok(Question { metric: Metric::Accuracy, ..choices(&context, letters, gold) })
}

/// As Python's `str.capitalize`.
fn capitalized(text: &str) -> String {
    let (first, rest) = text.split_at(text.ceil_char_boundary(1));
    first.to_uppercase() + &rest.to_lowercase()
}

/// HellaSwag's texts from WikiHow have marks such as `[step]`.
fn without_markup(text: &str) -> String {
    let (text, mut plain) = (text.trim().replace(" [title]", ". "), String::new());
    let mut rest = &text[..];
    while let Some((before, (_, after))) = rest.split_once('[').and_then(|(a, b)| Some((a, b.split_once(']')?))) {
        plain += before;
        rest = after;
    }
    (plain + rest).replace("  ", " ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_form_gives_the_prompt_of_the_harness() {
        let arc = "Question: Why?\nAnswer:| so|1";
        let mmlu = "The following are multiple choice questions (with answers) about old law.\n\n\
                    Why?\nA. a\nB. b\nC. c\nD. d\nAnswer:| C|2";
        let swag = json!({"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour", "ctx_b": "then I",
                          "endings": ["x", " [step] sip it."], "label": "1"});
        let options = json!([{"text": "as", "label": "1"}, {"text": "so", "label": "2"}]);
        for (record, wanted) in [
            (json!({"context": "Up", "choices": ["on", "in"], "gold": 1.0}), "Up| in|1"),
            (json!({"context": "Up", "target": " on"}), "Up| on|0"),
            (json!({"text": "It is a cat"}), "It is a| cat|0"),
            (json!("It is"), "It| is|0"),
            (swag, "Tea: Boil. Pour Then i|  sip it.|1"),
            (json!({"goal": "Why?", "sol1": "as", "sol2": "so", "label": 1}), arc),
            (
                json!({"question": "Why?", "choices": {"text": ["as", "so"], "label": ["A", "B"]}, "answerKey": "B"}),
                arc,
            ),
            (json!({"question": {"stem": "Why?", "choices": options}, "answerKey": "2"}), arc),
            (json!({"sentence": "So _ won.", "option1": "Al", "option2": "Bo", "answer": "2"}), "So Bo| won.|1"),
            (json!({"question": " Why? ", "subject": "old_law", "choices": ["a", "b", "c", "d"], "answer": 2}), mmlu),
            (json!(["Why?", "a", "b", "c", "d", "C"]), mmlu),
        ] {
            let Question { pairs, gold, .. } = parse(&record, "old_law_test").unwrap().unwrap();
            assert_eq!(format!("{}|{gold}", pairs[gold].join("|")), wanted);
        }
    }

    #[test]
    fn a_row_without_an_answer_is_refused() {
        for (record, wanted) in [
            (json!({"goal": "Why?", "sol1": "as", "sol2": "so", "label": -1}), "validation split"),
            (json!({"sentence": "So _ won.", "option1": "Al", "option2": "Bo", "answer": ""}), "validation split"),
            (json!({"context": "Up", "choices": ["on", "in"], "gold": 2}), "count them from 0"),
            (json!({"context": "Up", "choices": [], "gold": 0}), "two or more"),
            (json!({"context": "Up", "target": " "}), "no last word"),
            (json!({"prompt": "Up"}), "no question"),
            (json!(7), "no question"),
        ] {
            assert!(parse(&record, "").unwrap_err().contains(wanted), "{record}");
        }
    }
}
