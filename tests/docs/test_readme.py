from tests.docs.pages import run_page


def test_the_readme_runs_as_printed_in_an_empty_folder(tmp_path):
    run_page("README", tmp_path)
