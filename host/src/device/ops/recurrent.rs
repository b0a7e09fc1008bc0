//! The convolution, the gates and the recurrence of a gated DeltaNet.

use std::ops::Range;

use tb_kernels::MAX_STATE_SIDE;
use tb_kernels::math::{exp, ln, sigmoid};
use tb_kernels::ops::*;

use super::checks::{absent_or, all, is, shape};
use super::elements::{Elements, group_sum};
use super::operation::Operation;
use crate::types::DType::{Bf16, F32, U32};
use crate::types::Matrix;

/// Whether so many tokens are whole sequences, which have a state of this width or none.
fn are_sequences(tokens: u64, window: u32, [slots, positions, state]: [Matrix; 3], width: u64) -> bool {
    let columns = [(slots, tokens / u64::from(window).max(1)), (positions, tokens)];
    window > 0
        && tokens.is_multiple_of(window.into())
        && absent_or(state, &[F32], (state.rows, width))
        && columns
            .iter()
            .all(|&(own, rows)| absent_or(own, &[U32], (rows, 1)) && own.is_present() == state.is_present())
}

/// The rows of each sequence.
fn sequences(tokens: u64, window: u32) -> impl Iterator<Item = Range<u64>> {
    (0..tokens).step_by(window as usize).map(move |first| first..first + u64::from(window))
}

/// A sequence's row of the state if it has one, and that row again if it holds anything.
fn slot_of([slots, positions, state]: [Matrix; 3], rows: &Range<u64>) -> [Option<u64>; 2] {
    let slot = state
        .is_present()
        .then(|| u64::from(slots.word(rows.start / (rows.end - rows.start), 0)))
        .filter(|&slot| slot < state.rows);
    [slot, slot.filter(|_| positions.word(rows.start, 0) > 0)]
}

impl Operation for CausalConv {
    fn is_valid(&self) -> bool {
        let ((tokens, channels), taps) = (shape(self.input), Self::TAPS as u64);
        all(&[self.input, self.out], &[Bf16], (tokens, channels / 8 * 8))
            && is(self.weights, &[F32], (channels, taps))
            && are_sequences(tokens, self.window, [self.slots, self.positions, self.state], (taps - 1) * channels)
    }

    unsafe fn reference(self) {
        let Self { input, weights, slots, positions, state, out, window, reverse } = self;
        for (rows, col) in
            sequences(input.rows, window).flat_map(|rows| (0..input.cols).map(move |col| (rows.clone(), col)))
        {
            let ([slot, begun], places) =
                (slot_of([slots, positions, state], &rows), (0..Self::TAPS as u64 - 1).map(|at| at * input.cols + col));
            let order: Vec<_> = if reverse { rows.rev().collect() } else { rows.collect() };
            let earlier = places.clone().map(|place| begun.map_or(0.0, |slot| state.value(slot, place)));
            let inputs = Vec::from_iter(earlier.chain(order.iter().map(|&row| input.value(row, col))));
            for (&row, seen) in order.iter().zip(inputs.windows(Self::TAPS)) {
                out.put(row, col, (0..).zip(seen).fold(0.0, |sum, (tap, &x)| weights.value(col, tap).mul_add(x, sum)));
            }
            for (place, &x) in places.zip(&inputs[order.len()..]) {
                slot.into_iter().for_each(|slot| state.put(slot, place, x));
            }
        }
    }
}

fn are_gate_logits(logits: Matrix, log_rates: Matrix, bias: Matrix, group: u32) -> bool {
    all(&[log_rates, bias], &[F32], (1, bias.cols))
        && is(logits, &[F32], (logits.rows, 2 * bias.cols))
        && group > 0
        && bias.cols.is_multiple_of(group.into())
}

/// The head that a column of the logits belongs to, and whether it is that head's `a`.
fn head_of(col: u64, group: u32) -> (u64, bool) {
    let group = u64::from(group);
    (col / (2 * group) * group + col % group, col / group % 2 == 1)
}

impl Operation for DeltaGates {
    fn is_valid(&self) -> bool {
        are_gate_logits(self.logits, self.log_rates, self.bias, self.group)
            && is(self.gates, &[F32], shape(self.logits))
    }

    unsafe fn reference(self) {
        let Self { logits, log_rates, bias, gates, group } = self;
        for (row, col) in (0..logits.rows).flat_map(|row| (0..logits.cols).map(move |col| (row, col))) {
            match (head_of(col, group), logits.value(row, col)) {
                ((head, false), b) => gates.put(row, 2 * head + 1, sigmoid(b)),
                ((head, true), a) => {
                    let x = a + bias.value(0, head);
                    gates.put(
                        row,
                        2 * head,
                        exp(-exp(log_rates.value(0, head)) * if x > 20.0 { x } else { ln(1.0 + exp(x)) }),
                    );
                }
            }
        }
    }
}

impl Operation for DeltaGatesBackward {
    fn is_valid(&self) -> bool {
        are_gate_logits(self.logits, self.log_rates, self.bias, self.group)
            && is(self.d_gates, &[F32], shape(self.logits))
            && is(self.d_logits, &[Bf16], shape(self.logits))
            && are_sequences(self.logits.rows, self.window, [Matrix::ABSENT; 3], 0)
    }

    unsafe fn reference(self) {
        let Self { logits, log_rates, bias, d_gates, d_logits, group, window } = self;
        d_logits.put_all(|row, col| match (head_of(col, group), logits.value(row, col)) {
            ((head, false), b) => d_gates.value(row, 2 * head + 1) * (sigmoid(b) * (1.0 - sigmoid(b))),
            ((head, true), a) => {
                let later = (row..(row + 1).next_multiple_of(window.into())).rev();
                later.fold(0.0, |sum, row| sum + d_gates.value(row, 2 * head))
                    * (-exp(log_rates.value(0, head)) * sigmoid(a + bias.value(0, head)))
            }
        });
    }
}

/// Whether queries, keys, values and gates have the shapes of some heads.
fn are_delta_inputs([queries, keys, values, gates]: [Matrix; 4], heads: DeltaHeads) -> bool {
    let DeltaHeads { key_heads, value_heads, key_dim, value_dim } = heads;
    [key_dim, value_dim].iter().all(|side| (8..=MAX_STATE_SIDE).contains(side) && side.is_multiple_of(8))
        && (1..=value_heads).contains(&key_heads)
        && value_heads.is_multiple_of(key_heads)
        && all(&[queries, keys], &[Bf16], (values.rows, heads.key_width()))
        && [queries, keys].iter().all(Matrix::has_aligned_rows)
        && is(values, &[Bf16], (values.rows, heads.value_width()))
        && is(gates, &[F32], (values.rows, 2 * u64::from(value_heads)))
}

/// One value head of one sequence.
struct Head {
    rows: Range<u64>,
    number: u64,
    /// Its columns among the keys, and among the values.
    keys: Range<u64>,
    values: Range<u64>,
}

/// A head's state or its gradient, with a row for each channel of a key.
struct Square(Vec<Vec<f32>>);

fn heads_of(tokens: u64, window: u32, heads: DeltaHeads) -> impl Iterator<Item = Head> {
    let part = |index: u32, width: u32| u64::from(index * width)..u64::from((index + 1) * width);
    sequences(tokens, window).flat_map(move |rows| {
        (0..heads.value_heads).map(move |own| {
            let (keys, values) = (part(own / heads.group(), heads.key_dim), part(own, heads.value_dim));
            Head { rows: rows.clone(), number: own.into(), keys, values }
        })
    })
}

fn vector(all: Matrix, row: u64, cols: &Range<u64>) -> Vec<f32> {
    cols.clone().map(|col| all.value(row, col)).collect()
}

fn put_vector(all: Matrix, row: u64, first: u64, values: &[f32]) {
    (first..).zip(values).for_each(|(col, &value)| all.put(row, col, value));
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    group_sum(a.len() as u64, |sum, at| a[at as usize].mul_add(b[at as usize], sum))
}

/// The dot product in the order of a scan.
fn scan_dot(a: &[f32], b: &[f32]) -> f32 {
    let [first, second, third, fourth] = [0, 1, 2, 3].map(|part| {
        let [a, b] = [a, b].map(|all| Vec::from_iter(all.chunks(8).skip(part).step_by(4).flatten().copied()));
        dot(&a, &b)
    });
    (first + second) + (third + fourth)
}

fn times(factor: f32, values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| factor * value).collect()
}

impl Square {
    fn new(head: &Head, element: impl Fn(u64, u64) -> f32) -> Self {
        Self(
            (0..head.keys.end - head.keys.start)
                .map(|i| head.values.clone().map(|col| element(i, col)).collect())
                .collect(),
        )
    }

    fn scale(&mut self, factor: f32) {
        self.0.iter_mut().flatten().for_each(|own| *own *= factor);
    }

    fn add_outer(&mut self, by_row: &[f32], by_column: &[f32]) {
        for (row, left) in self.0.iter_mut().zip(by_row) {
            row.iter_mut().zip(by_column).for_each(|(own, &right)| *own = left.mul_add(right, *own));
        }
    }

    fn by_rows(&self, vector: &[f32]) -> Vec<f32> {
        self.0.iter().map(|row| scan_dot(row, vector)).collect()
    }

    fn by_columns(&self, vector: &[f32]) -> Vec<f32> {
        (0..self.0[0].len()).map(|col| scan_dot(&Vec::from_iter(self.0.iter().map(|row| row[col])), vector)).collect()
    }
}

impl Operation for DeltaRule {
    fn is_valid(&self) -> bool {
        let (tokens, width) = shape(self.values);
        are_delta_inputs([self.queries, self.keys, self.values, self.gates], self.heads)
            && is(self.out, &[Bf16], (tokens, width))
            && absent_or(self.errors, &[F32], (tokens, width))
            && are_sequences(
                tokens,
                self.window,
                [self.slots, self.positions, self.state],
                width * u64::from(self.heads.key_dim),
            )
    }

    unsafe fn reference(self) {
        let Self { queries, keys, values, gates, slots, positions, state, out, errors, heads, window } = self;
        for head in heads_of(values.rows, window, heads) {
            let [slot, begun] = slot_of([slots, positions, state], &head.rows);
            let place = |i: u64, col: u64| (i / 8 * values.cols + col) * 8 + i % 8;
            let mut square = Square::new(&head, |i, col| begun.map_or(0.0, |slot| state.value(slot, place(i, col))));
            for row in head.rows.clone() {
                let ([decay, beta], key) =
                    ([0, 1].map(|which| gates.value(row, 2 * head.number + which)), vector(keys, row, &head.keys));
                square.scale(decay);
                let error = Vec::from_iter(
                    head.values.clone().zip(square.by_columns(&key)).map(|(col, read)| values.value(row, col) - read),
                );
                square.add_outer(&key, &times(beta, &error));
                put_vector(out, row, head.values.start, &square.by_columns(&vector(queries, row, &head.keys)));
                if errors.is_present() {
                    put_vector(errors, row, head.values.start, &error);
                }
            }
            let Some(slot) = slot else { continue };
            for (i, own) in (0..).zip(&square.0) {
                head.values.clone().zip(own).for_each(|(col, &value)| state.put(slot, place(i, col), value));
            }
        }
    }
}

impl Operation for DeltaRuleBackward {
    fn is_valid(&self) -> bool {
        let Self { queries, keys, values, gates, errors, d_out, d_updates, d_by_head, heads, .. } = *self;
        are_delta_inputs([queries, keys, values, gates], heads)
            && are_sequences(values.rows, self.window, [Matrix::ABSENT; 3], 0)
            && all(&[errors, d_updates], &[F32], shape(values))
            && all(&[d_out, self.d_values], &[Bf16], shape(values))
            && all(&[self.d_queries, self.d_keys], &[Bf16], shape(keys))
            && is(d_by_head, &[F32], (values.rows, gates.cols * u64::from(heads.key_dim)))
            && is(self.d_gates, &[F32], shape(gates))
            && [values, errors, d_out, d_updates, d_by_head].iter().all(Matrix::has_aligned_rows)
    }

    unsafe fn reference(self) {
        let Self {
            queries, keys, values, gates, errors, d_out, d_updates, d_by_head, d_values, d_gates, heads, ..
        } = self;
        let width = u64::from(heads.key_dim);
        for head in heads_of(values.rows, self.window, heads) {
            let by_key = |row| [queries, keys].map(|all| vector(all, row, &head.keys));
            let by_value = |row| [errors, d_out, d_updates].map(|all| vector(all, row, &head.values));
            let gates_of = |row| [0, 1].map(|which| gates.value(row, 2 * head.number + which));
            let [d_query, d_key] = [0, 1].map(|which| (2 * head.number + which) * width);
            let [mut by_columns, mut state, mut by_rows] = [(); 3].map(|()| Square::new(&head, |_, _| 0.0));
            for row in head.rows.clone().rev() {
                let ([query, key], [decay, beta]) = (by_key(row), gates_of(row));
                by_columns.add_outer(&query, &vector(d_out, row, &head.values));
                let d_update = by_columns.by_columns(&key);
                by_columns.add_outer(&key, &times(-beta, &d_update));
                by_columns.scale(decay);
                put_vector(d_updates, row, head.values.start, &d_update);
                put_vector(d_values, row, head.values.start, &times(beta, &d_update));
            }
            for row in head.rows.clone() {
                let ([query, key], [error, d_out, d_update], [decay, beta]) =
                    (by_key(row), by_value(row), gates_of(row));
                state.scale(decay);
                put_vector(d_by_head, row, d_key, &times(beta, &state.by_rows(&d_update)));
                state.add_outer(&times(beta, &key), &error);
                let (own, written) = (state.by_rows(&d_out), beta * dot(&vector(values, row, &head.values), &d_update));
                put_vector(d_by_head, row, d_query, &own);
                put_vector(d_gates, row, 2 * head.number, &[dot(&query, &own) - written, dot(&error, &d_update)]);
            }
            for row in head.rows.clone().rev() {
                let ([query, key], [error, d_out, d_update], [decay, beta]) =
                    (by_key(row), by_value(row), gates_of(row));
                by_rows.add_outer(&query, &d_out);
                for (col, own) in (d_key..).zip(by_rows.by_rows(&error)) {
                    d_by_head.put(row, col, beta * own - d_by_head.value(row, col));
                }
                by_rows.add_outer(&times(-beta, &key), &d_update);
                by_rows.scale(decay);
            }
        }
        let group = u64::from(heads.group());
        for (which, out) in (0..).zip([self.d_queries, self.d_keys]) {
            let member = |row, col: u64, own| {
                d_by_head.value(row, (2 * (col / width * group + own) + which) * width + col % width)
            };
            out.put_all(|row, col| (0..group).fold(0.0, |sum, own| sum + member(row, col, own)));
        }
    }
}
