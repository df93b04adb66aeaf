# Records the README's GIF. From the top of the checkout: vhs demo/demo.tape
Output demo/demo.gif
Set Shell bash
Set FontSize 14
Set Width 1000
Set Height 640
Set Padding 16
Set Framerate 12
Type "python3 demo/run.py --pause 2.5"
Enter
Wait+Screen@30s /lets the agent stop/
Sleep 6s
