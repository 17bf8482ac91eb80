"""What each engine says of a module, where names, strings and sections look like IR's own syntax."""

from passopt.engines.survey import ModuleHeader

TARGET = 'target triple = "x86_64-pc-linux-gnu"\n'


def survey(rig, ir):
    return {each.name: each for each in rig.pool.survey((TARGET + ir).encode())}


def test_a_name_that_looks_like_syntax_says_nothing_of_its_function(rig):
    found = survey(
        rig,
        """declare void @" asm "(ptr)
        declare void @"x@llvm.objectsize blockaddress(@plain, "()
        %"type@naked _intrcc " = type { i32 }
        define internal %"type@naked _intrcc " @plain() "note"="naked" "kind"="interrupt" {
          call void @" asm "(ptr null)
          call void @"x@llvm.objectsize blockaddress(@plain, "()
          ret %"type@naked _intrcc " zeroinitializer }""",
    )["plain"]
    assert (found.linkage, len(found.calls), found.attributes) == ("internal", 2, frozenset())
    assert not (found.placed or found.context_sensitive or found.checks_bounds or found.address_taken)


def test_a_string_neither_calls_a_function_nor_hides_that_its_address_is_taken(rig):
    found = survey(
        rig,
        """@hook = global ptr @taken, section " call void @taken("
        @other = global i8 0, section "@idle"
        define void @taken() { ret void }
        define void @idle() { ret void }
        define void @f() { call void asm "# call void @idle()", ""()  ret void }""",
    )
    assert {name for name, each in found.items() if each.address_taken} == {"taken"}
    assert (found["f"].calls, found["f"].context_sensitive) == ({}, True)


def test_calls_are_told_from_other_uses(rig):
    found = survey(
        rig,
        """@second = alias void (), ptr @aliased
        @labels = global ptr blockaddress(@labelled, %there)
        define void @aliased() { ret void }
        define void @0() { ret void }
        define void @itself(ptr %p) { ret void }
        define void @labelled(ptr %p) { indirectbr ptr %p, [label %there]
          there: ret void }
        define void @f() { call void @second()  call void @0()  call void @0()
          call void @itself(ptr @itself)  ret void }""",
    )
    assert list(found["f"].calls.items()) == [("second", 1), ("0", 2), ("itself", 1)]
    assert {name for name, each in found.items() if each.address_taken} == {"aliased", "itself", "labelled"}


def test_sections_conventions_and_attributes_place_a_function(rig):
    found = survey(
        rig,
        """define void @constructor() section ".text.startup" { ret void }
        define void @lookalike() section ".text.startup\\22" { ret void }
        define x86_intrcc void @handler(ptr byval(i64) %frame) { ret void }
        define void @bare() naked { unreachable }
        define void @entry() "cmse_nonsecure_entry" { ret void }
        define void @ordinary(ptr noalias %p) { ret void }""",
    )
    assert {name for name, each in found.items() if not each.placed} == {"constructor", "ordinary"}
    assert not found["ordinary"].attributes


def test_attributes_and_settings_keep_the_spelling_that_fingerprints_are_made_of(rig):
    attributes = 'ssp noinline uwtable(sync) "z" "frame-pointer"="all" "a"="optnone \\22"'
    found = survey(rig, f"define void @f() {attributes} {{ ret void }}")["f"]
    assert (found.attributes, found.settings) == ({"noinline", "uwtable(sync)"}, 'ssp "a"="optnone \\22" "z"')


def test_intrinsics_that_ask_about_their_context_are_found(rig):
    found = survey(
        rig,
        """define ptr @caller() { %a = call ptr @llvm.returnaddress(i32 0)  ret ptr %a }
        define i64 @bound(ptr %p) { %n = call i64 @llvm.objectsize.i64.p0(ptr %p, i1 0, i1 0, i1 0)  ret i64 %n }
        define void @stop() { call void @llvm.trap()  ret void }""",
    )
    facts = [(each.context_sensitive, each.checks_bounds, each.calls) for each in found.values()]
    assert facts == [(True, False, {}), (True, True, {}), (False, False, {})]


def test_only_the_list_of_module_flags_sets_them(rig):
    ir = """define void @"dso_local hidden"() { ret void }
        define dso_local void @own() { ret void }
        !LIST = !{!0, !1, !2, !3}
        !0 = !{i32 8, !"PIC Level", i32 2}
        !1 = !{i32 1, !"SemanticInterposition", i32 1}
        !2 = !{i32 1, !"Code Model", i32 4}
        !3 = !{i32 1, !"target-abi", !"some"}"""
    for name, linkage, settings in (
        ("llvm.module.flags", "weak", ("some", True, "large")),
        ("notes", "external", ("", False)),
    ):
        listed = ir.replace("LIST", name)
        assert [each.linkage for each in survey(rig, listed).values()] == [linkage, "external"]
        assert rig.pool.read((TARGET + listed).encode()) == ModuleHeader("x86_64-pc-linux-gnu", *settings)
