//! Rebuilds nested rows from one leaf column of a Parquet file, by its definition and repetition levels.
//!
//! The row reader of the `parquet` crate does this too, but copies a dictionary's string for each use before a row can
//! be measured. A file of 2 KB thus takes a gigabyte.

use parquet::basic::{ConvertedType, Repetition};
use parquet::column::page::PageReader;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::SchemaDescriptor;
use serde_json::Value;

use super::Fault;
use super::row::{Budget, MAX_DEPTH};

/// One node on the way from the schema's root to a leaf.
struct Step {
    /// `None` for the nodes that only wrap the items of a list.
    key: Option<String>,
    repetition: Repetition,
}

pub struct Column {
    reader: ColumnReader,
    path: Vec<Step>,
}

impl Column {
    pub fn new(schema: &SchemaDescriptor, leaf: usize, pages: Box<dyn PageReader>) -> Result<Self> {
        let (descriptor, mut node, mut path) = (schema.column(leaf), schema.root_schema(), Vec::new());
        if descriptor.path().parts().len() > MAX_DEPTH {
            return Err(ParquetError::NYI(format!("its schema is nested over {MAX_DEPTH} deep")));
        }
        let mut parent_is_list = false;
        for name in descriptor.path().parts() {
            let child = node.get_fields().iter().find(|child| child.name() == name);
            let child = child.ok_or(ParquetError::General("a column is not in the schema".into()))?;
            // A list is a LIST group around a repeated group around the item. Old writers leave out the third level.
            let is_list = node.get_basic_info().converted_type() == ConvertedType::LIST && !path.is_empty();
            let wraps_item = parent_is_list && node.get_fields().len() == 1 && node.name() != "array";
            let key = (!is_list && !wraps_item).then(|| name.clone());
            path.push(Step { key, repetition: child.get_basic_info().repetition() });
            (node, parent_is_list) = (child, is_list);
        }
        Ok(Self { reader: get_column_reader(descriptor, pages), path })
    }

    /// Adds this column's part of the next row to `row`, and returns `false` at the column's end. The outer error is
    /// damage, and the inner one is a row that cannot be used.
    pub fn read_into(&mut self, row: &mut Value, budget: &mut Budget) -> Result<Result<bool, Fault>> {
        let mut assembly = Assembly { path: &self.path, row, budget };
        match &mut self.reader {
            ColumnReader::ByteArrayColumnReader(reader) => assembly.read(reader, string),
            ColumnReader::BoolColumnReader(reader) => assembly.read(reader, scalar),
            ColumnReader::Int32ColumnReader(reader) => assembly.read(reader, scalar),
            ColumnReader::Int64ColumnReader(reader) => assembly.read(reader, scalar),
            ColumnReader::FloatColumnReader(reader) => assembly.read(reader, scalar),
            ColumnReader::DoubleColumnReader(reader) => assembly.read(reader, scalar),
            _ => Err(ParquetError::NYI("a column of its text has a type that JSON lacks".into())),
        }
    }
}

fn string(bytes: ByteArray, budget: &mut Budget) -> Result<Value, Fault> {
    budget.string(bytes.as_utf8().map_err(|_| "it is not UTF-8 text; mend it")?)
}

fn scalar(value: impl Into<Value>, _: &mut Budget) -> Result<Value, Fault> {
    Ok(value.into())
}

struct Assembly<'a> {
    path: &'a [Step],
    row: &'a mut Value,
    budget: &'a mut Budget,
}

impl Assembly<'_> {
    fn read<T: DataType>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        convert: fn(T::T, &mut Budget) -> Result<Value, Fault>,
    ) -> Result<Result<bool, Fault>> {
        let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
        // The levels are counted because the crate does not count a last record that an empty page follows.
        let (.., levels) = reader.read_records(1, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
        let (mut values, mut indices) = (values.into_iter(), vec![0; self.path.len()]);
        let outcome = (0..levels).try_for_each(|entry| {
            self.budget.count_value()?;
            // A repetition level of n starts the next item of the nth list, and the first item of each list within.
            if let Some(&level @ 1..) = repetitions.get(entry) {
                indices[level as usize - 1] += 1;
                indices[level as usize..].fill(0);
            }
            let definition = definitions.get(entry).copied().unwrap_or(0);
            if let Some(leaf) = descend(self.row, self.path, definition, &indices) {
                *leaf = values.next().map_or(Ok(Value::Null), |value| convert(value, self.budget))?;
            }
            Ok(())
        });
        Ok(outcome.map(|()| levels > 0))
    }
}

/// Creates the objects and lists on a path, as far as the definition level says that they exist. `indices` has the
/// position in each list. Returns the leaf if the path reaches it.
fn descend<'a>(
    mut node: &'a mut Value,
    path: &[Step],
    mut definition: i16,
    indices: &[usize],
) -> Option<&'a mut Value> {
    let mut indices = indices.iter();
    for Step { key, repetition } in path {
        if let Some(key) = key {
            node = &mut node[key];
        }
        if *repetition == Repetition::REPEATED && node.is_null() {
            *node = Value::Array(Vec::new());
        }
        definition -= i16::from(*repetition != Repetition::REQUIRED);
        if definition < 0 {
            return None;
        }
        if *repetition == Repetition::REPEATED {
            let (items, &index) = (node.as_array_mut()?, indices.next()?);
            items.resize(items.len().max(index + 1), Value::Null);
            node = &mut items[index];
        }
    }
    Some(node)
}
