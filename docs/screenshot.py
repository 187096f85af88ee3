"""Run the full workflow on the emulator, and regenerate the manual's three screenshots.

xvfb-run -s "-screen 0 1366x768x24" python docs/screenshot.py [DIRECTORY]

If DIRECTORY is given, a screenshot of every page is written there instead.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from PyQt6.QtCore import QEventLoop, QTimer

from app.gui.application import create_application
from app.gui.main_window import MainWindow
from app.gui.widgets.preferences import UserPreferences
from app.lab import Lab


def process_events(min_duration_s=0.4, until_idle=True):
    """Run the event loop for at least `min_duration_s`, and if `until_idle`, until the session is idle."""
    loop, timer, deadline = QEventLoop(), QTimer(), time.monotonic() + min_duration_s
    timer.timeout.connect(
        lambda: (window.session.is_idle or not until_idle) and time.monotonic() > deadline and loop.quit()
    )
    timer.start(10)
    loop.exec()


def save_screenshot(name, until_idle=True):
    process_events(until_idle=until_idle)
    if output_directory:
        window.grab().save(str(output_directory / f"{name}.png"))
    elif name in MANUAL_SCREENSHOTS:
        window.grab().save(str(docs_directory / MANUAL_SCREENSHOTS[name]))


MANUAL_SCREENSHOTS = {"control": "window.png", "retina-movies": "retina.png", "imaging-sample": "imaging.png"}
docs_directory = Path(__file__).resolve().parent
output_directory = Path(sys.argv[1]).resolve() if sys.argv[1:] else None
if output_directory:
    output_directory.mkdir(parents=True, exist_ok=True)
application = create_application()
with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
    window = MainWindow(Lab(), UserPreferences(Path(temporary_directory)))
    window.show()
    page_names = [name for name in window.pages if name != window.hold.NAME]
    # The hold bends the fiber, after which an export would block on a modal prompt about stale masks.
    page_names.insert(page_names.index("Export") + 1, window.hold.NAME)
    for name in page_names:
        page = window.pages[name]
        window.show_page(name)
        save_screenshot(f"new-{name.lower().replace(' ', '-')}")
        if page is window.targets:
            page.add_sources(["digits:20", "text:λ", "spots:5"])
        elif page is window.control:
            page.action.click()
            process_events()
            page.table.selectRow(2)
        elif page is window.hold:
            page.action.click()
            for bend in [*range(1, 21), *[60] * 50, *range(58, 28, -2)]:
                process_events(0.2, until_idle=False)
                page.bend_slider.slider.setValue(bend)
            process_events(1, until_idle=False)
            save_screenshot("holding", until_idle=False)
            window.step_bar.stop_button.click()
            page.tabs.setCurrentIndex(1)
        elif page is window.retina:
            page.action.click()
            for tab_index, view in enumerate(("movies", "learning")):
                process_events()
                page.tabs.setCurrentIndex(tab_index)
                page.movies.slider.setValue(300)
                save_screenshot(f"retina-{view}")
            page.tabs.setCurrentIndex(2)
        elif page is window.imaging:
            window.top_bar.new_run_button.click()  # The hold left the fiber bent.
            process_events()
            page.action.click()
            save_screenshot("imaging-sample")
            page.tabs.setCurrentIndex(1)
            page.denoise.record_button.click()
            process_events()
            page.action.click()
        elif page is not window.runs:
            page.action.click()
        process_events()
        if page is window.setup:
            page.alignment.live_button.click()
        save_screenshot(name.lower().replace(" ", "-"))
    window.close()
