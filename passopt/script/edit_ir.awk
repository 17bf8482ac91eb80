# Edits IR as LLVM prints it. It reads the edits, and then the module twice. The edits that
# take its marks off again go to the file UNDO. An edit is ACTION, VALUE and NAME, with tabs between.
BEGIN { FS = "\t"; printf "" > (undo = ENVIRON["UNDO"]) }
reading == "edits" && $1 == "inline" { site[$2, $3]; caller[$2]; next }
reading == "edits" && $1 == "only" { chosen[$3]; choosing = 1; next }
reading == "edits" { n = ++edits[$3]; action[$3, n] = $1; value[$3, n] = $2; next }
reading == "first" {
    if (match($0, /^attributes #[0-9]+ = [{]/)) {
        id = substr($0, 13, RLENGTH - 16) + 0
        group[id] = substr($0, RLENGTH + 1, length($0) - RLENGTH - 1)
        if (id > last) last = id
    }
    next
}
/^define / {
    name = symbol("\\(")
    attributes = cut()
    apply(1)
    if (choosing && !(name in chosen)) mark("optnone")
    print relinked(before, 8) reference(attributes) after
    next
}
/^@/ && (name = symbol(" = ")) in edits {
    start = end + 1
    apply(0)
    print relinked($0, start)
    next
}
/^  (%[^ ]+ = )?([a-z]*tail )?(call|invoke) / && name in caller {
    if ((name, symbol("\\(")) in site) {
        attributes = cut()
        if (!has("noinline")) attributes = " alwaysinline" attributes
        $0 = before reference(attributes) after
    }
}
{ print }
END { for (text in made) print "attributes #" made[text] " = {" text "}" }

# Returns the first symbol of the line that SUFFIX follows. Those with no name are all "@".
function symbol(suffix,    parts, count, i, found) {
    count = split($0, parts, "\"")
    masked = parts[1]
    for (i = 2; i <= count; i++) {
        if (i % 2 == 0) gsub(/./, "q", parts[i])
        masked = masked "q" parts[i]
    }
    if (!match(masked, "@[^ (),]+" suffix)) return ""
    end = RSTART + RLENGTH - 1
    found = substr($0, RSTART, RLENGTH - (suffix == " = " ? 3 : 1))
    if (found ~ /^@[0-9]+$/) return "@"
    gsub(/"/, "", found)
    return found
}
# Splits the line into what is before and after its attributes, and returns those.
function cut(    depth, rest) {
    for (depth = 1; depth && match(substr(masked, end + 1), /[()]/);)
        depth += substr(masked, end += RSTART, 1) == "(" ? 1 : -1
    if (match(substr(masked, end + 1), /^ (local_)?unnamed_addr/)) end += RLENGTH
    if (match(substr(masked, end + 1), /^ addrspace[(][0-9]+[)]/)) end += RLENGTH
    before = substr($0, 1, end)
    after = rest = substr($0, end + 1)
    if (!match(rest, /^ #[0-9]+/)) return " "
    after = substr(rest, RLENGTH + 1)
    return group[substr(rest, 3, RLENGTH - 2) + 0]
}
function reference(text) {
    if (text == " ") return ""
    if (!(text in made)) made[text] = ++last
    return " #" made[text]
}
function has(word) { return index(substr(attributes, 1, index(attributes "\"", "\"")), " " word " ") }
function mark(word) {
    if (has(word)) return
    attributes = " " word attributes
    print "unmark\t" word "\t" name > undo
}
function apply(is_function,    i, what, word, at) {
    restored = kept = ""
    for (i = 1; (name, i) in action; i++) {
        what = action[name, i]
        word = value[name, i]
        if (what == "mark" && is_function) mark(word)
        if (what == "unmark" && (at = has(word)))
            attributes = substr(attributes, 1, at) substr(attributes, at + length(word) + 2)
        if (what == "set" && !index(attributes, " " substr(word, 1, index(word "=", "=") - 1))) attributes = attributes word " "
        if (what == "keep") kept = 1
        if (what == "restore") restored = word
    }
}
# Returns the line with the linkage that its edits give it, which begins at START.
function relinked(line, start,    rest, linkage) {
    rest = substr(line, start)
    if (restored) sub(restored == "internal" ? "^weak[_a-z]* dso_local" : "^weak[_a-z]*", restored, rest)
    linkage = substr(rest, 1, index(rest, " ") - 1)
    if (kept && (sub(/^linkonce/, "weak", rest) || sub(/^internal/, "weak_odr dso_local", rest)))
        print "restore\t" linkage "\t" name > undo
    return substr(line, 1, start - 1) rest
}
