//! Recognizes a whole table in one JSON object, as `DataFrame.to_json` writes it unless it is asked for records.

use serde_json::{Map, Value};

use super::row::choose_fields;

/// Takes the rows out of an object that is such a table, and leaves any other object as it is.
pub fn take_rows(object: &mut Map<String, Value>, named: Option<&str>) -> Option<Vec<Value>> {
    let names: Vec<_> = object.keys().map(String::as_str).collect();
    if let Ok(fields) = choose_fields(named, &names) {
        // Numbers as keys tell a column from a text in several languages, which is an object too.
        let is_column = |name: &&str| object[*name].as_object().is_some_and(is_numbered);
        let fields: Vec<String> =
            fields.iter().all(is_column).then(|| fields.into_iter().map(String::from).collect())?;
        return Some(by_columns(object, &fields));
    }
    if is_numbered(object) && object.values().all(Value::is_object) {
        // This is `orient="index"`.
        return Some(std::mem::take(object).into_values().collect());
    }
    let columns = object.get("columns").and_then(Value::as_array).cloned();
    if columns.is_none() && !object.contains_key("schema") {
        return None;
    }
    let rows = std::mem::take(object.get_mut("data")?.as_array_mut()?);
    // The rows of `orient="table"` are objects already, and those of `orient="split"` are lists.
    let Some(columns) = columns else { return Some(rows) };
    let names: Vec<_> = columns.iter().map(|name| name.as_str().unwrap_or_default()).collect();
    let Ok(fields) = choose_fields(named, &names) else {
        // One row with these fields is enough for the error that lists them.
        return Some(vec![names.iter().map(|&name| (name, Value::Null)).collect()]);
    };
    let places: Vec<_> = fields.iter().filter_map(|field| names.iter().position(|name| name == field)).collect();
    let record = |mut row: Value| places.iter().map(|&at| (names[at], row.get_mut(at).map(Value::take))).collect();
    Some(rows.into_iter().map(record).collect())
}

fn is_numbered(object: &Map<String, Value>) -> bool {
    !object.is_empty() && object.keys().all(|key| key.parse::<i64>().is_ok())
}

/// Reads `orient="columns"`, the default, in which each column is an object from row labels to cells.
fn by_columns(columns: &mut Map<String, Value>, fields: &[String]) -> Vec<Value> {
    let mut rows = Map::new();
    for field in fields {
        for (label, cell) in columns.get_mut(field).and_then(Value::as_object_mut).into_iter().flatten() {
            rows.entry(label).or_insert(Value::Null)[field] = cell.take();
        }
    }
    rows.into_values().collect()
}
