//! Users' names as words of a POSIX shell.

/// One word of a shell. What JSON or a page could not carry is spelt out for `printf`.
pub fn quoted(bytes: &[u8]) -> String {
    if !bytes.is_empty() && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:@+".contains(byte)) {
        return String::from_utf8_lossy(bytes).into();
    }
    let spelt = |byte: u8| format!("'\"$(printf '\\{byte:03o}')\"'");
    let mut word = String::new();
    for chunk in bytes.utf8_chunks() {
        word.extend(chunk.valid().chars().map(|letter| match letter {
            '\'' => r"'\''".into(),
            // A substitution would drop a newline.
            _ if letter.is_control() && letter != '\n' => letter.to_string().bytes().map(spelt).collect(),
            _ => letter.to_string(),
        }));
        word.extend(chunk.invalid().iter().copied().map(spelt));
    }
    format!("'{word}'")
}
