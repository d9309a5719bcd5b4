//! Reads typed values out of TOML, so that every error can point at its place in the file.

use crate::config::{Keyword, limits::InRange};
use std::{
    fmt::Display,
    ops::{Range, RangeInclusive},
    path::{Path, PathBuf},
    time::Duration,
};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// An error, and the bytes of the file that it is about.
#[derive(Debug)]
pub struct ReadError {
    pub span: Range<usize>,
    pub message: String,
}

impl From<toml::de::Error> for ReadError {
    fn from(error: toml::de::Error) -> Self {
        // TOML takes a bare IP address for a number with too many points.
        let is_number = error.message().starts_with("invalid float");
        let hint = if is_number { ": an address needs quotes" } else { "" };
        Self {
            span: error.span().unwrap_or_default(),
            message: format!("{}{hint}", error.message()),
        }
    }
}

pub type Result<T> = std::result::Result<T, ReadError>;

/// One key's value, or one item of its list.
#[derive(Clone, Copy)]
pub struct TomlValue<'a> {
    key: &'static str,
    toml: &'a Spanned<DeValue<'a>>,
    folder: &'a Path,
}

impl<'a> TomlValue<'a> {
    pub fn error(self, message: impl Display) -> ReadError {
        ReadError { span: self.toml.span(), message: format!("{}: {message}", self.key) }
    }

    fn mismatch(self, expected: impl Display) -> ReadError {
        self.error(format!("expected {expected}, found {}", self.toml.get_ref().type_str()))
    }

    pub fn is_table(self) -> bool {
        self.toml.get_ref().is_table()
    }

    pub fn text(self) -> Result<&'a str> {
        self.toml.get_ref().as_str().ok_or_else(|| self.mismatch("text in quotes"))
    }

    /// Trims the text and passes it to `parse`.
    pub fn parsed<T, E: Display>(
        self,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<T> {
        // For a value such as `8080` or `true`, an error from `parse` helps more than "expected
        // text", so `parse` sees it first.
        let text = match self.toml.get_ref() {
            DeValue::Integer(digits) => digits.as_str(),
            DeValue::Boolean(flag) => {
                if *flag {
                    "true"
                } else {
                    "false"
                }
            }
            _ => self.text()?,
        };
        let value = parse(text.trim()).map_err(|error| self.error(error))?;
        self.text().map(|_| value)
    }

    pub fn flag(self) -> Result<bool> {
        self.toml.get_ref().as_bool().ok_or_else(|| self.mismatch("true or false, without quotes"))
    }

    /// `false` turns the feature off; anything else is for `read`.
    pub fn unless_false<T>(self, read: impl FnOnce(Self) -> Result<T>) -> Result<Option<T>> {
        if self.toml.get_ref().as_bool() == Some(false) { Ok(None) } else { read(self).map(Some) }
    }

    pub fn float(self) -> Result<f64> {
        match self.toml.get_ref() {
            DeValue::Float(float) => float.as_str().parse().map_err(|error| self.error(error)),
            DeValue::Integer(_) => self.number(0..=u32::MAX).map(f64::from),
            _ => Err(self.mismatch("a number, without quotes")),
        }
    }

    pub fn number<T: TryFrom<i64> + InRange>(self, range: RangeInclusive<T>) -> Result<T> {
        let DeValue::Integer(digits) = self.toml.get_ref() else {
            return Err(self.mismatch("a whole number, without quotes"));
        };
        i64::from_str_radix(digits.as_str(), digits.radix())
            .ok()
            .and_then(|number| T::try_from(number).ok())
            .filter(|number| range.contains(number))
            .ok_or_else(|| self.error(T::out_of(&range)))
    }

    pub fn duration(self, range: RangeInclusive<Duration>) -> Result<Duration> {
        const FORM: &str = r#"a duration with its unit, such as "500ms", "2s" or "1h""#;
        let text = self.text().map_err(|_| self.mismatch(FORM))?;
        // In lower case, "5M" is minutes and not months.
        let duration = humantime::parse_duration(&text.trim().to_lowercase())
            .map_err(|_| self.error(format!("{text:?} is not {FORM}")))?;
        duration.within(&range).map_err(|reason| self.error(reason))
    }

    pub fn keyword<T: Keyword>(self) -> Result<T> {
        self.parsed(|text| {
            let found = T::WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            found.map(|&(_, value)| value).ok_or_else(|| {
                let words: Vec<_> = T::WORDS.iter().map(|&(word, _)| word).collect();
                format!("{text:?} is not one of {}", words.join(", "))
            })
        })
    }

    /// A relative path starts from the config file's folder.
    pub fn path(self) -> Result<PathBuf> {
        match self.text()? {
            "" => Err(self.error("the path is empty")),
            path => Ok(self.folder.join(path)),
        }
    }

    /// The items of a list. A single value counts as a list of one.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let items: &[_] = match self.toml.get_ref() {
            DeValue::Array(items) => items,
            _ => std::slice::from_ref(self.toml),
        };
        items.iter().map(move |toml| Self { toml, ..self })
    }

    /// The value of `key`, if this is a table that has it.
    pub fn child(self, key: &'static str) -> Option<Self> {
        Section::new(self.key, 0..0, self.toml.get_ref().as_table(), self.folder).find(key)
    }

    /// An error about `key` in this table. It points at the table if the key is absent.
    pub fn error_at(self, key: &'static str, message: impl Display) -> ReadError {
        self.child(key).unwrap_or(Self { key, ..self }).error(message)
    }

    /// Reads a list, and refuses an empty one.
    pub fn list<T>(self, read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let items: Vec<T> = self.items().map(read).collect::<Result<_>>()?;
        if items.is_empty() {
            return Err(self.error("the list is empty: add to it, or remove the key"));
        }
        Ok(items)
    }

    /// Reads a table, and refuses any key that `read` did not ask for.
    pub fn section<T>(self, read: impl FnOnce(&mut Section<'a>) -> Result<T>) -> Result<T> {
        let table = self.toml.get_ref().as_table().ok_or_else(|| self.mismatch("a table"))?;
        Section::new(self.key, self.toml.span(), Some(table), self.folder).read(read)
    }
}

/// A table being read. Keys match in any letter case.
pub struct Section<'a> {
    title: &'static str,
    span: Range<usize>,
    table: Option<&'a DeTable<'a>>,
    folder: &'a Path,
    known: Vec<&'static str>,
}

impl<'a> Section<'a> {
    pub fn new(
        title: &'static str,
        span: Range<usize>,
        table: Option<&'a DeTable<'a>>,
        folder: &'a Path,
    ) -> Self {
        Self { title, span, table, folder, known: Vec::new() }
    }

    pub fn read<T>(mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let value = read(&mut self)?;
        let mut unused = self.known.clone();
        let mut keys: Vec<_> = self.table.into_iter().flat_map(DeTable::keys).collect();
        keys.sort_by_key(|key| key.span().start);
        for key in keys {
            let matches = |known: &&str| known.eq_ignore_ascii_case(key.get_ref());
            let message = if unused.iter().any(matches) {
                unused.retain(|known| !matches(known));
                continue;
            } else if self.known.iter().any(matches) {
                format!("{:?} is given twice, in different letter case", key.get_ref())
            } else {
                let advice = match self.known.iter().find(|known| resembles(key.get_ref(), known)) {
                    Some(known) => format!("did you mean `{known}`?"),
                    None => format!("the keys here are {}", self.known.join(", ")),
                };
                format!("unknown key {:?} in {}: {advice}", key.get_ref(), self.title)
            };
            return Err(ReadError { span: key.span(), message });
        }
        Ok(value)
    }

    fn find(&self, key: &'static str) -> Option<TomlValue<'a>> {
        let (_, toml) = self.table?.iter().find(|(k, _)| k.get_ref().eq_ignore_ascii_case(key))?;
        Some(TomlValue { key, toml, folder: self.folder })
    }

    pub fn is_flag(&self, key: &'static str) -> bool {
        self.find(key).is_some_and(|value| value.flag().is_ok())
    }

    pub fn get<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(TomlValue<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        if !self.known.contains(&key) {
            self.known.push(key);
        }
        self.find(key).map(read).transpose()
    }

    pub fn require<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(TomlValue<'a>) -> Result<T>,
    ) -> Result<T> {
        self.require_because(key, &format!("missing from this {}", self.title), read)
    }

    /// As [`Self::require`], with `why` as the error if the key is absent.
    pub fn require_because<T>(
        &mut self,
        key: &'static str,
        why: &str,
        read: impl FnOnce(TomlValue<'a>) -> Result<T>,
    ) -> Result<T> {
        self.get(key, read)?.ok_or_else(|| {
            let mut keys = self.table.into_iter().flat_map(DeTable::keys);
            match keys.find(|typed| resembles(typed.get_ref(), key)) {
                Some(typo) => ReadError {
                    span: typo.span(),
                    message: format!("unknown key {:?}: did you mean `{key}`?", typo.get_ref()),
                },
                None => self.error(key, why),
            }
        })
    }

    /// Reads a table inside this one. If it is absent, `read` sees an empty table.
    pub fn section<T>(
        &mut self,
        key: &'static str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        match self.get(key, Ok)? {
            Some(value) => value.section(read),
            None => Self::new(key, self.span.clone(), None, self.folder).read(read),
        }
    }

    /// An error about `key`. It points at the section's start if the key is absent.
    pub fn error(&self, key: &'static str, message: impl Display) -> ReadError {
        match self.find(key) {
            Some(value) => value.error(message),
            None => ReadError { span: self.span.clone(), message: format!("{key}: {message}") },
        }
    }

    /// Refuses each of `keys` that is present, if `condition` holds.
    pub fn refuse(&self, condition: bool, keys: &[&'static str], why: &str) -> Result<()> {
        let present = keys.iter().filter(|_| condition).find_map(|key| self.find(key));
        present.map_or(Ok(()), |value| Err(value.error(why)))
    }

    /// Refuses each key that `read` asks for and that nothing has read before.
    pub fn refuse_unread<T>(
        &mut self,
        why: &str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<()> {
        self.refusing(true, why, read).map(drop)
    }

    /// Refuses a flag that nothing has read before, unless it only states its `default`.
    pub fn refuse_unread_flag(
        &mut self,
        key: &'static str,
        default: bool,
        why: &str,
    ) -> Result<()> {
        let is_unread = !self.known.contains(&key);
        let is_changed = self.get(key, TomlValue::flag)? == Some(!default);
        self.refuse(is_unread && is_changed, &[key], why)
    }

    /// Runs `read`. If `condition` holds, refuses every new key that it asks for.
    pub fn refusing<T>(
        &mut self,
        condition: bool,
        why: &str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let first = self.known.len();
        let value = read(self)?;
        self.refuse(condition, &self.known[first..], why).map(|()| value)
    }
}

/// What other balancers call some of our keys.
const SYNONYMS: [(&str, &str); 10] = [
    ("balance", "algorithm"),
    ("bind", "listen"),
    ("check", "health"),
    ("inter", "interval"),
    ("max_conns", "max_connections"),
    ("maxconn", "max_connections"),
    ("mode", "protocol"),
    ("proxy_protocol", "send_proxy"),
    ("server", "backends"),
    ("servers", "backends"),
];

fn resembles(typed: &str, known: &str) -> bool {
    let typed = typed.to_lowercase();
    SYNONYMS.contains(&(&typed, known))
        || typed.len() < 64 && strsim::osa_distance(&typed, known) <= 1 + known.len() / 8
}
