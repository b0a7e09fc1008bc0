//! Ends a text before its first stop string, and holds back what may become one.

/// Watches a text that comes in pieces.
pub struct StopStrings {
    stops: Vec<String>,
    held: String,
}

impl StopStrings {
    /// None of the strings is empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    /// Takes a piece, and gives the text that is now certain, and whether a stop string follows that.
    ///
    /// The stop string that ends first counts, so the result does not depend on where the pieces end.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, bool) {
        self.held += piece;
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start)));
        if let Some((_, start)) = found.min() {
            return (self.held[..start].into(), true);
        }
        let may_stop = |&start: &usize| !is_last && self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_stop).unwrap_or(self.held.len());
        (self.held.drain(..certain).collect(), false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_a_text_is_cut_it_ends_before_its_first_stop_string() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut text = |most| String::from_iter((0..rng.usize(1..=most)).map(|_| ['a', 'é', '猫'][rng.usize(..3)]));
        for _ in 0..5000 {
            let (stops, pieces) = ([text(4), text(5)], [(); 4].map(|()| text(3)));
            let whole = pieces.concat();
            let mut starts = (1..=whole.len()).filter_map(|end| whole.get(..end));
            let cut = starts.find_map(|own| stops.iter().filter_map(|stop| own.strip_suffix(stop)).min());
            let (mut watcher, mut found) = (StopStrings::new(stops.to_vec()), String::new());
            let has_stopped = pieces.iter().enumerate().any(|(index, piece)| {
                let (certain, has_stopped) = watcher.push(piece, index == 3);
                found += &certain;
                has_stopped
            });
            assert_eq!((&found[..], has_stopped), (cut.unwrap_or(&whole), cut.is_some()), "{stops:?} {pieces:?}");
        }
    }

    #[test]
    fn only_what_may_become_a_stop_string_is_held_back() {
        let mut watcher = StopStrings::new(vec!["\n\nQ:".into()]);
        assert_eq!(["a\n", "\n", "\nb"].map(|piece| watcher.push(piece, false).0), ["a", "", "\n\n\nb"]);
    }
}
