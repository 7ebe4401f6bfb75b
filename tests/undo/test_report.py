"""What an item of a report says about itself."""

from backstay import UndoItem


def test_the_details_of_a_conflict_are_short_and_on_one_line_each():
    conflict = UndoItem("r/c", "write_file", "a", now="one\ntwo", would_be="x " * 150, changed_by="run_2")
    assert conflict.details() == ["now: 'one\\ntwo'", f"would be: '{'x ' * 100}'...", "changed by: run_2"]
    assert UndoItem("r/c", "write_file", "a").details() == []


def test_an_item_is_matched_by_its_name_a_glob_or_a_folder_above_it():
    item = UndoItem("r/c", "write_file", "src/app.py")
    places = ["src/app.py", "*.py", "src", "src/", "sr", "app.py", "src/app"]
    assert [place for place in places if item.matches(place)] == ["src/app.py", "*.py", "src", "src/"]
