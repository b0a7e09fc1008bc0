//! Spends a budget of bytes on the choices that lower the loss most for each byte.

/// One way to store something.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub bytes: u64,
    pub loss: f64,
}

/// The index of a choice for each item. It starts from each one's first, which must be its smallest, and adds at most
/// `spare` bytes to those.
pub fn choose(items: &[Vec<Choice>], mut spare: u64) -> Vec<usize> {
    let mut chosen = vec![0; items.len()];
    loop {
        let upgrades = items.iter().zip(&chosen).enumerate().flat_map(|(item, (choices, &now))| {
            let now = choices[now];
            choices.iter().enumerate().filter(move |(_, own)| own.loss < now.loss).filter_map(move |(index, own)| {
                let cost = own.bytes.checked_sub(now.bytes).filter(|&cost| cost <= spare)?;
                Some(((now.loss - own.loss) / cost as f64, item, index, cost))
            })
        });
        let Some((_, item, index, cost)) = upgrades.max_by(|a, b| a.0.total_cmp(&b.0)) else { return chosen };
        (chosen[item], spare) = (index, spare - cost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_sensitive_item_is_widened_first_and_the_rest_is_used_up() {
        let item =
            |scale: f64| [(3, 1.0), (4, 0.25), (8, 0.0)].map(|(bytes, loss)| Choice { bytes, loss: scale * loss });
        let items = [1.0, 100.0, 2.0].map(|scale| item(scale).to_vec());
        let wanted = [(0, [0, 0, 0]), (1, [0, 1, 0]), (3, [1, 1, 1]), (6, [0, 2, 1]), (99, [2, 2, 2])];
        assert_eq!(wanted.map(|(spare, _)| choose(&items, spare)), wanted.map(|(_, own)| own.to_vec()));
    }
}
