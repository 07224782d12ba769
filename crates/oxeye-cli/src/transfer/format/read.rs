//! The lines that `import` reads: exports of any format so far, and what people write.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::VERSION;
use super::fields::{Fields, Items};
use crate::transfer::item::{Hashes, Index, Item};

/// The fields whose absence would change a record without a word.
const MEANINGFUL: [&str; 9] = [
    "key",
    "key_base64",
    "value",
    "value_base64",
    "partition_key",
    "partition_key_base64",
    "indexes",
    "modifications_count",
    "ephemeral",
];

/// Fields that give another store's dump away, those that it has once it is converted, and how.
const FOREIGN: [(&[&str], &[&str], &str); 3] = [
    (
        &["flags", "lockindex", "modifyindex"],
        &["value_base64"],
        "Consul's, whose values are base64; convert the dump with \
         `jq -c '.[] | {key: (.key // .Key), value_base64: (.value // .Value // \"\")}'`",
    ),
    (
        &["kvs", "createrevision", "modrevision"],
        &["key_base64", "value_base64"],
        "etcd's, whose keys and values are base64; convert the dump with \
         `jq -c '.kvs[] | {key_base64: .key, value_base64: (.value // \"\")}'`",
    ),
    (
        &["encoding", "valueencoding", "keyencoding", "base64", "isbase64"],
        &["value_base64"],
        "one that says how it is encoded; remove that field, and name a value in base64 \"value_base64\"",
    ),
];

/// What a line holds. Format 1 begins and ends an export on the lines of records.
#[derive(Debug, Default, PartialEq)]
pub(in crate::transfer) struct Line {
    pub(in crate::transfer) item: Option<Item>,
    pub(in crate::transfer) begins: bool,
    pub(in crate::transfer) ends: bool,
    /// How many records the export that it ends had.
    pub(in crate::transfer) records: Option<u64>,
}

pub(in crate::transfer) fn parse(line: &[u8]) -> Result<Line> {
    let text = str::from_utf8(line).ok().context(
        "it is not UTF-8; save the file as UTF-8 (`>` in Windows PowerShell writes UTF-16)",
    )?;
    let text = text.trim_start_matches('\u{feff}').trim_end();
    match text.trim_start().chars().next() {
        None => return Ok(Line::default()),
        Some('{') => {}
        Some('[') => bail!(
            "it starts a JSON array; write one object a line, with all its fields, as `jq -c '.[]'` does"
        ),
        Some(_) => bail!(r#"it is not a JSON object like {{"key":"/a","value":"1"}}"#),
    }
    let fields: Fields<'_> = serde_json::from_str(text).map_err(|error| explain(&error, text))?;
    let format = fields.get("format", "a number")?.unwrap_or(VERSION);
    ensure!(format <= VERSION, "it has format {format}, and this oxeye reads up to {VERSION}");
    match fields.get::<&str>("export", "").ok().flatten() {
        Some("begin") => return Ok(Line { begins: true, ..Line::default() }),
        Some("end") => {
            return Ok(Line {
                ends: true,
                records: fields.get("records", "a number")?,
                ..Line::default()
            });
        }
        // This is what `jq '{key, value}'` makes of those two.
        _ if fields.has("key") && fields.are_null() => return Ok(Line::default()),
        _ => check_names(&fields)?,
    }
    let mark = |name| {
        Ok::<_, anyhow::Error>(format == 1 && fields.get(name, "true or false")? == Some(true))
    };
    Ok(Line {
        item: Some(item(&fields)?),
        begins: mark("first")?,
        ends: mark("last")?,
        records: None,
    })
}

fn item(fields: &Fields<'_>) -> Result<Item> {
    let hashes =
        fields.get("shard_hashes", "two hashes")?.map(|[min, max]: [u32; 2]| Hashes { min, max });
    ensure!(hashes.is_none_or(|it| it.min <= it.max), "\"shard_hashes\" must rise");
    let (shard, partition_key) = (fields.get("shard", "a number")?, fields.bytes("partition_key")?);
    let count: Option<i64> = fields.get("modifications_count", "a whole number")?;
    let entries = fields.get("indexes", "a list of up to 1,024 entries")?;
    let index = |text: &str| {
        let entry: Fields<'_> = serde_json::from_str(text).ok().context("it is not an object")?;
        Ok(Index { name: entry.required_bytes("name")?, key: entry.required_bytes("key")? })
    };
    let indexes = entries.into_iter().flat_map(|Items(all)| all).map(|entry| index(entry.get()));
    Ok(Item {
        key: fields.required_bytes("key")?,
        value: fields.required_bytes("value")?,
        modifications: count,
        indexes: indexes.collect::<Result<_>>().context("an entry of \"indexes\" is wrong")?,
        is_placed: partition_key.is_some() || fields.has("partition_key"),
        partition_key,
        hashes: hashes.or(shard.map(|_| Hashes::ALL)),
        shard: shard.unwrap_or_default(),
        is_ephemeral: fields.get("ephemeral", "true or false")?.unwrap_or_default(),
        ..Item::default()
    })
}

fn check_names(fields: &Fields<'_>) -> Result<()> {
    fn is_like(a: &str, b: &str) -> bool {
        fn letters(name: &str) -> impl Iterator<Item = u8> {
            name.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase())
        }
        letters(a).eq(letters(b))
    }
    for (signs, encoded, whose) in FOREIGN {
        let sign = fields.names().find(|name| signs.iter().any(|sign| is_like(sign, name)));
        if let Some(sign) = sign.filter(|_| !encoded.iter().all(|name| fields.has(name))) {
            bail!("by its field \"{sign:.40}\" it is a record of another store: {whose}");
        }
    }
    for name in fields.names().filter(|name| !MEANINGFUL.contains(name)) {
        if let Some(meant) = MEANINGFUL.iter().find(|known| is_like(known, name)) {
            bail!("the field \"{name:.40}\" must be written {meant:?}");
        }
    }
    Ok(())
}

fn explain(error: &serde_json::Error, text: &str) -> anyhow::Error {
    if error.is_eof() {
        return anyhow!(
            "its JSON object does not end: the file is cut short, or the object is spread over several lines (`jq -c .` joins them)"
        );
    }
    if text.get(..error.column()).unwrap_or(text).contains("}\r") {
        return anyhow!("its lines end in CR alone; save the file with LF or CRLF");
    }
    // The parser saw only this line, so its line number would mislead.
    anyhow!(error.to_string().replace(" at line 1 column ", " at column "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_as_people_save_it_is_the_clean_one() {
        let clean = Item { key: "/a".into(), value: " 1\r\n".into(), ..Item::default() };
        for (before, after) in [("", ""), ("\u{feff}", "\r\n"), (" \t", " \n")] {
            let line = format!(r#"{before}{{"value":" 1\r\n", "key":"/a", "more":[]}}{after}"#);
            assert_eq!(parse(line.as_bytes()).unwrap().item.as_ref(), Some(&clean));
        }
        for empty in ["\u{feff} \r\n", r#"{"key":null,"value":null}"#] {
            assert_eq!(parse(empty.as_bytes()).unwrap(), Line::default());
        }
    }

    #[test]
    fn a_bad_line_is_refused_with_its_cause() {
        for (line, cause) in [
            (&b"\xff\xfe{\0"[..], "not UTF-8"),
            (b"{}\r{}", "CR alone"),
            (br#"{"key":"a","ephemeral":"yes","value":""}"#, r#""ephemeral" is not true or false"#),
            (b"key,value", "not a JSON object"),
            (br#"[{"key":"a","value":""}]"#, "JSON array"),
            (br#"{"key":"a","val"#, "does not end"),
            (br#"{"key":"a"}"#, r#"no "value""#),
            (br#"{"key":"a","value":null}"#, r#"no "value""#),
            (br#"{"key":"a","value":1}"#, r#""value" is not a string"#),
            (br#"{"key":"a","value":"","value_base64":""}"#, "both"),
            (br#"{"key_base64":"!","value":""}"#, r#""key_base64" is not base64"#),
            (br#"{"key":"a","key":"b","value":""}"#, r#""key" comes twice at column"#),
            (br#"{"Key":"a","value":""}"#, r#""Key" must be written "key""#),
            (br#"{"key":"a","value":"","partitionKey":"p"}"#, r#"written "partition_key""#),
            (br#"{"key":"a","value":"","indexes":[{"name":"i"}]}"#, r#"no "key""#),
            (br#"{"key":"a","value":"","shard_hashes":[2,1]}"#, "must rise"),
            (br#"{"shard_hashes":"new","format":3}"#, "format 3"),
            (br#"{"key":"app/limit","flags":0,"value":"MTA="}"#, "Consul"),
            (br#"{"LockIndex":0,"Key":"a","Value":"MTA="}"#, "Consul"),
            (br#"{"key":"YQ==","create_revision":2,"value":"MTA="}"#, "etcd"),
            (br#"{"key":"YQ==","mod_revision":2,"value_base64":"MTA="}"#, "etcd"),
            (br#"{"header":{},"kvs":[]}"#, "etcd"),
            (br#"{"key":"a","value":"MTA=","encoding":"base64"}"#, "how it is encoded"),
        ] {
            let error = format!("{:#}", parse(line).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn another_stores_record_is_taken_once_its_base64_is_named() {
        let line = br#"{"key":"app/limit","flags":0,"value_base64":"MTA="}"#;
        assert_eq!(parse(line).unwrap().item.unwrap().value, "10");
    }
}
